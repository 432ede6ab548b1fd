"""With one rank, `braidflow run` behaves as `python` does."""

import json


def test_a_script_sees_what_python_would_show_it(shell):
    shell.write("app/sibling.py", "")
    shell.write(
        "app/main.py",
        """
        import json, os, sys
        import sibling
        world = [os.environ[name] for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")]
        print(json.dumps([__name__, sys.argv, input(), world]))
        sys.exit(7)
        """,
    )
    arguments = ["--ranks", "3", "--", "-m", "--help", ""]
    result = shell.run("app/main.py", *arguments, stdin="typed\n")
    (hint,) = result.stderr.splitlines()
    assert result.returncode == 7 and "write `braidflow run --ranks N app/main.py`" in hint
    world = ["0", "1", "127.0.0.1"]
    assert json.loads(result.stdout) == ["__main__", ["app/main.py", *arguments], "typed", world]


def test_a_modules_traceback_is_pythons(shell):
    shell.write("tool/__init__.py", "")
    shell.write("tool/__main__.py", "import sys\nraise KeyError(sys.argv[1:])")
    result = shell.run("-m", "tool", "--ranks", "2")
    plain = shell.python("-m", "tool", "--ranks", "2")
    assert result.returncode == 1
    assert "KeyError: ['--ranks', '2']" in result.stderr
    own_lines = [line for line in plain.stderr.splitlines() if "runpy" not in line]
    assert result.stderr.splitlines() == own_lines


def test_a_missing_module_gets_one_line(shell):
    result = shell.run("-m", "absent.tool")
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert line.startswith("braidflow: cannot run 'absent.tool': no such module; install it for")
