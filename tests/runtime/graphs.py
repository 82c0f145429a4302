"""Stream capture, by the driver's own calls or as the emulator plays it."""

import contextlib

import ngpnet
from tests.emulator import capture_state


def checked(returned):
    status, *results = returned
    assert int(status) == 0, status
    return results[0] if results else None


class Graph:
    def __init__(self, device, blocking=False, stream=None):
        from cuda.bindings import driver

        self.driver, self.stream = driver, stream or ngpnet.Stream(device, blocking=blocking)
        self.handle = driver.CUstream(self.stream.handle)
        checked(driver.cuCtxSetCurrent(checked(driver.cuStreamGetCtx(self.handle))))

    @contextlib.contextmanager
    def capture(self):
        strictest = self.driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
        checked(self.driver.cuStreamBeginCapture(self.handle, strictest))
        try:
            yield self.stream
        finally:
            graph = checked(self.driver.cuStreamEndCapture(self.handle))
        self.executable = checked(self.driver.cuGraphInstantiate(graph, 0))

    def replay(self):
        checked(self.driver.cuGraphLaunch(self.executable, self.handle))


def captured_stream(device):
    """A new stream that is being captured. Fails at the end if the capture was ruined."""
    return capturing(device, ngpnet.Stream(device, blocking=False))


@contextlib.contextmanager
def capturing(device, stream):
    """The captured work is run once."""
    if device == "cuda":
        graph = Graph(device, stream=stream)
        with graph.capture():
            yield stream
        graph.replay()
        return
    state = capture_state()
    state.stream, state.is_ruined = stream.handle, False
    try:
        yield stream
    finally:
        state.stream = None
    assert not state.is_ruined
