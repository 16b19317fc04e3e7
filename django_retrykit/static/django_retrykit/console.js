"use strict";

const content = document.getElementById("content-main");
const PATIENCE = 15000;

// A page whose content has data-refresh fetches itself again that many seconds apart.
function keepFresh() {
    const seconds = Number(content.dataset.refresh);
    if (seconds) {
        setTimeout(() => untilSeen().then(refresh).finally(keepFresh), seconds * 1000);
    }
}

function untilSeen() {
    return new Promise((resolve) => {
        if (document.hidden) {
            document.addEventListener("visibilitychange", resolve, {once: true});
        } else {
            resolve();
        }
    });
}

async function refresh() {
    const warning = document.getElementById("rk-stale");
    let why = "the server does not answer";
    try {
        const response = await fetch(location.href, {
            headers: {"X-Retrykit-Refresh": "1"},
            redirect: "manual",
            signal: AbortSignal.timeout(PATIENCE),
        });
        why = response.type === "opaqueredirect" ? "you are signed out" : `the server answers ${response.status}`;
        const page = new DOMParser().parseFromString(await response.text(), "text/html");
        const fresh = page.querySelector("#content-main.rk");
        if (fresh.dataset.state !== content.dataset.state) {  // throws on an error page, which has no such element
            document.querySelectorAll(".messagelist .success").forEach((outdated) => outdated.remove());
        }
        update(content, fresh);
        warning.hidden = true;
    } catch {
        const drawn = document.getElementById("rk-drawn").textContent.replace("As of", "as of");
        warning.textContent = `This page cannot refresh itself, because ${why}. It shows things ${drawn}.`;
        warning.hidden = false;
    }
}

// The elements stay, and with them the focus, what is typed or chosen, and how far anything is scrolled.
function update(old, fresh) {
    if (old.nodeType !== Node.ELEMENT_NODE) {
        if (old.nodeValue !== fresh.nodeValue) {
            old.nodeValue = fresh.nodeValue;
        }
        return;
    }
    if (old.name === "as_of" && isFilledIn(old.form)) {  // it says what the person saw as they decided
        return;
    }
    for (const name of old.getAttributeNames()) {
        if (!fresh.hasAttribute(name)) {
            old.removeAttribute(name);
        }
    }
    for (const {name, value} of fresh.attributes) {
        if (old.getAttribute(name) !== value) {
            old.setAttribute(name, value);
        }
    }
    updateChildren(old, fresh);
}

function isFilledIn(form) {
    return [...form.querySelectorAll("input")].some((field) => field.type === "text" && field.value !== field.defaultValue);
}

// A row keeps its element wherever it moves, so that a button under the focus never comes to stand for another job.
function kindOf(node) {
    const name = node.nodeType === Node.ELEMENT_NODE && (node.getAttribute("id") ?? node.getAttribute("data-key"));
    return `${node.nodeName} ${name}`;
}

function updateChildren(old, fresh) {
    const spare = new Map();
    for (const node of old.childNodes) {
        spare.set(kindOf(node), [...(spare.get(kindOf(node)) ?? []), node]);
    }
    const wanted = [...fresh.childNodes].map((node) => {
        const kept = spare.get(kindOf(node))?.shift();
        if (kept) {
            update(kept, node);
        }
        return kept ?? node;
    });
    [...spare.values()].flat().forEach((node) => node.remove());
    // To move an element is to take its focus away, so the others move around the one that has it.
    const focused = wanted.findIndex((node) => node.contains(document.activeElement));
    let next = null;
    for (let index = wanted.length - 1; index >= 0; next = wanted[index--]) {
        const node = wanted[index];
        if (index !== focused && (node.parentNode !== old || node.nextSibling !== next)) {
            old.insertBefore(node, next);
        } else if (index === focused) {
            while (node.nextSibling && node.nextSibling !== next) {
                old.insertBefore(node.nextSibling, node);
            }
        }
    }
}

document.addEventListener("click", (event) => {
    const question = event.target.dataset.confirm;
    if (question && !confirm(question)) {
        event.preventDefault();
    }
});

// A page that a form has led to names the address at which it can be fetched, so Back and Reload send nothing again.
if (content.dataset.address) {
    history.replaceState(null, "", content.dataset.address);
}
keepFresh();
