"""The program itself, `plugins` and `doctor`."""

import hidet

COMMAND = """
from hidet_core import Command, HidetValueError, hookimpl

def run(arguments):
    if arguments.status < 0:
        raise HidetValueError("first line\\n  second line")
    return arguments.status

@hookimpl
def register_command():
    configure = lambda parser: parser.add_argument("status", type=int)
    return [Command({name!r}, "exit, 100% of the time", configure, run)]
"""

BACKEND = """
from hidet_core import Backend, BuildError, hookimpl

class Abacus(Backend):
    name = "abacus"
    target = generate = compile = None

    def diagnose(self):
        raise BuildError("the beads are missing")

@hookimpl
def register_backend():
    return [Abacus()]
"""

BAD_RECORD = "from hidet_core import hookimpl\n@hookimpl\ndef register_schedule(): return [3]"


def lines(done):
    return [" ".join(line.split()) for line in done.stdout.splitlines()]


def failures(done):
    return [line for line in lines(done) if line.startswith("FAIL")]


def test_version(sandbox):
    assert sandbox.hidet("--version").stdout == f"hidet-core {hidet.__version__}\n"


def test_a_plugin_adds_a_command(sandbox):
    sandbox.install("extra", COMMAND.format(name="exit"))
    listed = lines(sandbox.hidet())
    assert "exit exit, 100% of the time" in listed
    assert {"run", "plugins", "doctor"} <= {line.partition(" ")[0] for line in listed}
    sandbox.hidet("exit", 7, status=7)
    assert sandbox.hidet("exit", -1, status=1).stderr == "hidet: error: first line second line\n"
    assert "invalid choice" in sandbox.hidet("exit", 7, status=2, HIDET_DISABLE_PLUGINS="extra").stderr


def test_a_plugin_cannot_take_a_built_in_name(sandbox):
    sandbox.install("extra", COMMAND.format(name="run"))
    done = sandbox.hidet("--help")
    assert done.stderr == "hidet: warning: the plugin 'extra' cannot replace the built-in command 'run'\n"
    assert "100%" not in done.stdout


def test_plugins_gives_each_state_and_its_reason(sandbox):
    sandbox.install("extra", COMMAND.format(name="exit"))
    sandbox.install("bad", BAD_RECORD)
    done = sandbox.hidet("plugins", HIDET_DISABLE_PLUGINS="resolve")
    assert done.stderr == ""
    assert {
        "extra extra_dist 1.2 active register_command",
        "bad bad_dist 1.2 failed its register_schedule must return a list of Schedule instances, not [3]",
        f"resolve hidet-core {hidet.__version__} disabled disabled by HIDET_DISABLE_PLUGINS",
    } <= set(lines(done))


def test_doctor_passes_here_and_gives_the_origin_of_settings(sandbox):
    (sandbox.folder / "hidet.toml").write_text("num_threads = 1")
    done = sandbox.hidet("doctor", HIDET_DISABLE_PLUGINS="resolve")
    assert f"ok configuration num_threads = 1, from {sandbox.folder / 'hidet.toml'}" in lines(done)
    assert "note plugin resolve disabled by HIDET_DISABLE_PLUGINS" in lines(done)
    assert any(line.startswith("ok back end cpu") for line in lines(done))


def test_doctor_reports_every_fault_at_once(sandbox):
    sandbox.install("bad", BAD_RECORD)
    sandbox.install("abacus", BACKEND)
    (sandbox.folder / "file").touch()
    done = sandbox.hidet("doctor", status=1, HIDET_CACHE_DIR="file/cache")
    cache, plugin, backend, *_ = failures(done)
    assert cache.startswith(f"FAIL cache cannot write to {sandbox.folder / 'file/cache'}")
    assert plugin.startswith("FAIL plugin bad its register_schedule must return")
    assert backend == "FAIL back end abacus the beads are missing"


def test_doctor_fails_with_no_back_end(sandbox):
    (failure,) = failures(sandbox.hidet("doctor", status=1, HIDET_DISABLE_PLUGINS="cpu,cuda"))
    assert "nothing can be compiled" in failure


def test_a_broken_configuration_is_reported_once(sandbox):
    (sandbox.folder / "hidet.toml").write_text("num_thread = 1")
    (failure,) = failures(sandbox.hidet("doctor", status=1))
    (line,) = sandbox.hidet("plugins", status=1).stderr.splitlines()
    for text in failure, line:
        assert text.endswith("unknown setting 'num_thread'; did you mean 'num_threads'?")
