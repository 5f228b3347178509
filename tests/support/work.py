"""What a rank does in the tests. It imports no DeepSpeed, which fixes its device as it is imported."""

from dataclasses import replace

from rayft.data.encoder import Encoder
from rayft.data.steps import Course
from rayft.loop.events import Metrics, Order, Saved
from rayft.loop.worker import work
from support import pretend
from support.processes import own_device


def course(config, data, *start):
    return Course(config, data.train, data.validation, Encoder(data.vocabulary, data.rules).map, *start)


def train_rank(job, data, dealer, events, device, wrap_shares, orders, rank):
    def open_feed(cursor, account, can_share):
        deal = replace(dealer, share_prefixes=dealer.share_prefixes and can_share).deal
        shares = (deal(step)[rank] for step in course(job.config, data, cursor, account))
        return wrap_shares(shares) if wrap_shares else shares

    def emit(event):
        if isinstance(event, Metrics) and device == pretend.NAME:
            event.values["waits"] = dict(pretend.waits)
            pretend.waits.clear()
        if rank == 0 or isinstance(event, Saved):
            events.put(event)

    return work(job, open_feed, own_device(device), emit, orders)


def go_on():
    return Order.GO_ON


def stop():
    return Order.STOP
