"""For a worker that is told to stop between an acknowledgement and the fetch that was to carry it."""

from celery.worker import state

from celery_retrykit.worker.redis.fetch import Fetcher

takes_along = Fetcher.takes_along


def and_stop(self, tag):
    state.should_stop = 0
    self.channel._brpop_start = lambda *args, **kwargs: None
    return takes_along(self, tag)


Fetcher.takes_along = and_stop
