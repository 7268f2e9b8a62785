"""The parts on single ops: whether they are right, and how far each is from what the device can do."""

import json
import re

from checking import Failed
from random_qwen import SHAPES
from training import HERE, TORCH, Bench


def with_libraries(bench: Bench) -> dict[str, str]:
    """For the programs that link the ops themselves. What is inherited may name the driver's folder."""
    additions: dict[str, list[object]] = {
        "LD_LIBRARY_PATH": [HERE / "lib/shardfit", TORCH / "lib", *TORCH.parent.glob("nvidia/*/lib")],
        "LD_PRELOAD": ["libshardfit_cuda.so"] if bench.on_gpu else [],
    }
    inherited = bench.session.environment
    return {name: ":".join(map(str, filter(None, [inherited.get(name), *more]))) for name, more in additions.items()}


def ops(bench: Bench) -> None:
    session = bench.session
    with session.check("op tests") as result:
        forms = "*cuda_*" if bench.on_gpu else "*emulated*"
        environment = with_libraries(bench) | {"OMP_WAIT_POLICY": "passive"}
        output = session.run([HERE / "bin/ops_test", f"--gtest_filter={forms}"], 360, environment)
        passed = re.findall(r"\[       OK \] \S*/([a-z_]+)_\w+ ", output)
        result["summary"] = ", ".join(f"{passed.count(form)} {form}" for form in sorted(set(passed)))
        if ("cuda_fused" if bench.on_gpu else "emulated") not in passed:
            raise Failed("no test ran the fused kernels")

    with session.check("doctor") as result:
        doctor = bench.shardfit("doctor", "--device", bench.device, "--offload-dir", bench.work, "--no-store")
        output = session.run(doctor, 180)
        result["details"] = output[output.rindex("\nRates") :].strip()


def op_times(bench: Bench) -> None:
    """An op's bound is the longer of its bytes at the rate of a large copy, and its FLOP at that of a large product."""
    tokens, row_tokens = (256, 128) if bench.tiny else (16384, 1024)
    for name in ["small"] if bench.tiny else ["0.5B", "7B"]:
        with bench.session.check(f"{name}, {tokens:,} tokens at a time") as result:
            shape = SHAPES[name]
            sizes = [tokens, row_tokens, shape.hidden, shape.mlp, shape.heads, shape.kv_heads]
            command = [HERE / "bin/op_times", bench.precision, bench.capability, *sizes]
            output = bench.session.run(command, 240, with_libraries(bench))
            copy, product, *timed = (json.loads(line) for line in output.splitlines() if line.startswith('{"op"'))
            bandwidth, rate = copy["bytes"] / copy["seconds"], product["flop"] / product["seconds"]
            lines = [f"{'':36}{'us':>10}{'bound':>10}  from   share of the bound's rate"]
            for op in timed:
                op["bound"], cause = max((op["bytes"] / bandwidth, "bytes"), (op["flop"] / rate, "FLOP"))
                times = f"{op['seconds'] * 1e6:10,.0f}{op['bound'] * 1e6:10,.0f}"
                lines.append(f"{op['op']:36}{times}  {cause:5}{op['bound'] / op['seconds']:7.0%}")
            result |= {"bytes_per_second": bandwidth, "flop_per_second": rate, "ops": timed}
            result["summary"] = f"a copy moves {bandwidth / 1e9:,.0f} GB/s; a product does {rate / 1e12:,.2f} TFLOP/s"
            result["details"] = "\n".join(lines)
