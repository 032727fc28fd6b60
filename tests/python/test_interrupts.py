"""Long calls hear Ctrl-C, and the child of a fork never hangs."""

import pytest
from conftest import need, python

LONG_CALLS = {
    "quantize": """
        a = np.broadcast_to(np.random.default_rng(0).standard_normal(8192, "f"), (1 << 16, 8192))
        call = lambda: bl.quantize(a, "nf4", search=True)
    """,
    "the simulator": """
        from kernel_text import kernel_source, run
        body = "for i in range(1 << 30):\\n    for j in range(1 << 30):\\n        x[0] += 1"
        call = lambda: run(kernel_source(body), "sim:sm_90", np.zeros(1, "i"))
    """,
    "a remote read": """
        import fsspec, socket
        silent = socket.create_server(("127.0.0.1", 0))
        fsspec.filesystem("http")
        call = lambda: bl.load(f"http://127.0.0.1:{silent.getsockname()[1]}/m.safetensors")
    """,
    "load": """
        import json, struct, tempfile
        header = {f"{i}": {"dtype": "U8", "shape": [1 << 30], "data_offsets": [i << 30, i + 1 << 30]} for i in range(6)}
        file, text = tempfile.NamedTemporaryFile(suffix=".safetensors"), json.dumps(header).encode()
        file.write(struct.pack("<Q", len(text)) + text), file.truncate(8 + len(text) + (6 << 30)), file.flush()
        call = lambda: bl.load(file.name)
    """,
}


@pytest.mark.parametrize("name", LONG_CALLS)
def test_ctrl_c_ends_a_long_call(name):
    """The handler lets the first signals pass. Python alone would run it once, after the call, however many came."""
    script = f"""
        import signal, sys, bitlathe as bl, numpy as np
        sys.path.insert(0, {__file__.rpartition("/")[0]!r})
        {LONG_CALLS[name]}
        heard = []

        def interrupt(*_):
            heard.append(1)
            if len(heard) == 4:
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
        try:
            call()
        except KeyboardInterrupt:
            signal.setitimer(signal.ITIMER_REAL, 0)
            print("interrupted", bl.matmul(np.ones(32, "f"), bl.quantize(np.ones((1, 32)), "ternary"))[0])
    """
    done = python(script)
    assert done.stdout == "interrupted 32.0\n", done.stderr


FORKS = """
    import os, signal, threading, bitlathe as bl, numpy as np

    def in_a_child(call):
        if (child := os.fork()) == 0:
            signal.alarm(60)
            try:
                os._exit(0 if call() else 1)
            except bl.Error as error:
                os._exit(0 if "fork" in str(error) else 2)
        assert os.waitpid(child, 0)[1] == 0
"""


def test_a_fork_while_another_thread_runs_a_model():
    script = """
    a, done = np.ones((300, 300), "f"), threading.Event()
    call = lambda: (bl.einsum("ij,jk->ik", a, a) == 300).all()

    def repeat():
        while not done.is_set():
            call()

    call()
    (thread := threading.Thread(target=repeat, daemon=True)).start()
    for _ in range(20):
        in_a_child(call)
    done.set()
    thread.join()
    """
    done = python(FORKS + script)
    assert done.returncode == 0, done.stderr


def test_a_fork_after_opencl():
    script = f"""
    w = bl.quantize(np.ones((16, 32)), "ternary").to({need("opencl")!r})
    call = lambda: (bl.matmul(np.ones(32, "f"), w) == 32).all()
    assert call()
    in_a_child(call)
    in_a_child(lambda: w.to("cpu").to("opencl"))
    assert call()
    """
    done = python(FORKS + script)
    assert done.returncode == 0, done.stderr


def test_a_model_hears_ctrl_c_and_another_signal_s_handler_may_use_it():
    script = """
    import faulthandler, os, signal, threading, bitlathe as bl, numpy as np
    faulthandler.dump_traceback_later(120, exit=True)
    a, results = np.ones((64, 512), "f"), []
    call = lambda a: bl.einsum("ij,kj->ik", a, a, device="sim:sm_80")
    call(a[:2, :2])
    signal.signal(signal.SIGALRM, lambda *_: results.append(call(a[:2, :2])[0, 0]))
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    results.append(call(a)[0, 0])
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        call(np.ones((1 << 12, 1 << 14), "f"))
    except KeyboardInterrupt:
        print(*sorted(results))
    """
    done = python(script)
    assert done.stdout == "2.0 512.0\n", done.stderr
