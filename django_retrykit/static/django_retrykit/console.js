"use strict";

// A page whose content has data-refresh fetches itself again that many seconds apart.
function keepFresh() {
    const seconds = Number(document.getElementById("content-main").dataset.refresh);
    if (seconds) {
        setTimeout(() => refresh().finally(keepFresh), seconds * 1000);
    }
}

function isInUse(content) {
    const typed = [...content.querySelectorAll("input[type=text]")].some((input) => input.value);
    const focused = content.querySelector(":focus-visible, select:focus, :active");
    return document.hidden || typed || focused || String(getSelection());
}

async function refresh() {
    const content = document.getElementById("content-main");
    if (isInUse(content)) {
        return;
    }
    try {
        const response = await fetch(location.href, {redirect: "error"});
        const page = new DOMParser().parseFromString(await response.text(), "text/html");
        const fresh = page.querySelector("#content-main.rk");
        fresh.id = content.id;  // throws on an error page, which has no such element
        if (!isInUse(content)) {
            content.replaceWith(fresh);
        }
    } catch {
        document.getElementById("rk-stale").hidden = false;
    }
}

document.addEventListener("click", (event) => {
    const question = event.target.dataset.confirm;
    if (question && !confirm(question)) {
        event.preventDefault();
    }
});

keepFresh();
