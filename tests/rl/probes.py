def fill_the_host():
    """The demo's MTP layer fits, and the whole model does not."""
    from latentserve.runtime.worker import sleep

    sleep.free_host_bytes = lambda: 5 << 20


def capture_nothing():
    """Workers then run the graphs' padded shapes kernel by kernel."""
    from latentserve.runtime.worker.worker import Worker

    Worker.capture = lambda *_: None
