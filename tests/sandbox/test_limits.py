import subprocess
import sys

from mhrl.sandbox.limits import Limits, exceeded

SPAWNER = """
import subprocess
held = b"x" * (200 << 20)
print(flush=True)
while True:
    subprocess.run(["true"])
"""


def test_a_process_that_starts_others_is_not_charged_twice_for_its_memory(tmp_path):
    with subprocess.Popen([sys.executable, "-c", SPAWNER], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            looks = {exceeded(Limits(memory_gib=0.3), process.pid, tmp_path, 0) for _ in range(100)}
            assert looks == {None}
            assert exceeded(Limits(memory_gib=0.1), process.pid, tmp_path, 0) == "more than 0.1 GiB of memory"
        finally:
            process.kill()
