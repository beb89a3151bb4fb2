"""Times the command beside `cp` + `sync`, and beside torch.load + save_file. Prints Markdown.

It needs torch, which writes the checkpoints, and free space in --folder for three times the largest size.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Every tensor gets its own storage, but all have the same pages, so a 10 GiB file takes little memory to save.
SAVE = """
import sys, tempfile, torch
path, gib, case = sys.argv[1], int(sys.argv[2]), sys.argv[3]
count, rows = (gib, 65536) if case == "1 GiB tensors" else (16 * gib, 4096)
with tempfile.NamedTemporaryFile() as pages:
    torch.randn(rows, 4096).numpy().tofile(pages.name)
    tensors = [torch.from_file(pages.name, size=rows * 4096).view(rows, 4096) for _ in range(count)]
    torch.save({f"layer{i}": t.T if case == "transposed" else t for i, t in enumerate(tensors)}, path)
"""
TORCH_ROUTE = """
import sys, torch, safetensors.torch
safetensors.torch.save_file(torch.load(sys.argv[1], weights_only=True), sys.argv[2])
"""


def run_once(command: list[str], output: Path) -> tuple[float, float]:
    """Seconds until the output is on disk, and the peak of anonymous memory in MiB, sampled every 5 ms."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            sizes = re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max([peak, *map(int, sizes)])
            time.sleep(0.005)
    if process.returncode:
        raise SystemExit(f"{command} failed")
    subprocess.run(["sync", output], check=True)
    seconds = time.perf_counter() - start
    output.unlink()
    return seconds, peak / 1024


def report(folder: Path, gib: int, case: str, rounds: int, everything: bool = False) -> None:
    source, output = folder / "model.pt", folder / "model.safetensors"
    subprocess.run([sys.executable, "-c", SAVE, source, str(gib), case], check=True)
    subprocess.run(["sync", source], check=True)
    paths = [str(source), str(output)]
    convert = [sys.executable, "-m", "tensoracle.convert", *paths]
    commands = {"`cp` + `sync`": ["cp", "--reflink=never", *paths], "`tensoracle-convert`": convert}
    if everything:
        for dtype in ("bfloat16", "float16"):
            commands[f"with `--dtype {dtype}`"] = [*convert, "--dtype", dtype]
        commands["`torch.load` + `save_file` + `sync`"] = [sys.executable, "-c", TORCH_ROUTE, *paths]
    runs = [[run_once(command, output) for command in commands.values()] for _ in range(rounds)]
    copy_seconds = min(run[0][0] for run in runs)
    for name, results in zip(commands, zip(*runs, strict=True), strict=True):
        seconds, memory = min(results)[0], max(memory for _, memory in results)
        print(
            f"| {gib} GiB, {case} | {name} | {seconds:.2f} | {seconds / copy_seconds:.2f} | {memory:.0f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="where the files go; default: the temporary folder")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--large", type=int, default=10, metavar="GIB", help="the last case's size; 0 skips it"
    )
    options = parser.parse_args()
    print(f"float32, {len(os.sched_getaffinity(0))} cores, whole processes, best of {options.rounds}\n")
    print("| Checkpoint | Method | Seconds | x `cp` + `sync` | Anonymous MiB |\n|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        for case in ("64 MiB tensors", "1 GiB tensors", "transposed"):
            report(Path(name), 1, case, options.rounds, everything=case == "64 MiB tensors")
        if options.large:
            report(Path(name), options.large, "64 MiB tensors", 1)


if __name__ == "__main__":
    main()
