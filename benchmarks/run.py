"""Runs the benchmarks, and writes their tables into the manual. Run: python benchmarks/run.py [NAME ...]

Each table goes between the two markers that bear its benchmark's name. One that crashes keeps its old table.
One that misses a target fails too, but its table is written.
"""

import compileall
import re
import subprocess
import sys
from pathlib import Path

from measure import MISSED

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "reference" / "performance.md"

# As pip did for the baselines. Under PYTHONDONTWRITEBYTECODE, each start would otherwise compile our source again.
for source in ("src", "sandbox"):
    compileall.compile_dir(HERE.parent / source, quiet=1)

failed = []
for name in sys.argv[1:] or re.findall(r"<!-- (\w+) -->", PAGE.read_text()):
    done = subprocess.run([sys.executable, HERE / f"{name}.py"], stdout=subprocess.PIPE, text=True)
    print(done.stdout, flush=True)
    if done.returncode:
        failed.append(name)
    if done.returncode not in (0, MISSED):
        continue
    table = "".join(line for line in done.stdout.splitlines(keepends=True) if line.startswith("|"))
    before, opening, rest = PAGE.read_text().partition(f"<!-- {name} -->\n")
    _, closing, after = rest.partition(f"<!-- /{name} -->")
    PAGE.write_text(f"{before}{opening}\n{table}\n{closing}{after}")
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
