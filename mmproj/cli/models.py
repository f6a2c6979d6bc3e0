"""The commands that are about a model."""

import math
from pathlib import Path
from typing import Any, get_args

import mmproj
from mmproj import builders, runtime
from mmproj.builders.table import FAMILIES, MODEL_TYPES
from mmproj.cli.parsing import Args, Commands, Exit, in_bytes, options_of, report
from mmproj.export.saving import DTYPES
from mmproj.media.kinds import choose_kind
from mmproj.spec.config import Modality
from mmproj.tools.bundles import FORMATS


def declare(commands: Commands) -> None:
    commands.add(models)
    commands.add(check, model=True, runs=True).add_argument("files", nargs="+", metavar="FILE")

    sub = commands.add(inspect, model=True, runs=True)
    sub.add_argument("--modality", choices=get_args(Modality), help="by default, all that the model takes")
    sub.add_argument("--graph", action="store_true", help="list every node with its fact, and the input keys")
    sub.add_argument("--phase", help="list the graph after this phase, such as merge, precision or kernels")
    sub.add_argument("--profile", action="store_true", help="time each node; this loads the weights")
    sub.add_argument("--compare", action="store_true", help="hold each node against plain float32 on the CPU")
    sub.add_argument("--input", metavar="FILE", help="what to profile or compare on; by default, noise")

    sub = commands.add(extract, model=True)
    sub.add_argument("--out", required=True, metavar="DIR")
    sub.add_argument("--format", choices=FORMATS, default=FORMATS[0], help="onnx is for programs without Python")
    sub.add_argument("--dtype", choices=DTYPES, help="of the ONNX files; by default float32")


def models(args: Args) -> Exit:
    """List the supported values of a config's model_type, with what each takes."""
    found: dict[str, Any] = {}
    for name in MODEL_TYPES:
        own = [family for family in FAMILIES if name in family.model_types]
        encoders = [(kind, each) for kind in get_args(Modality) for family in own if (each := getattr(family, kind))]
        options = (f"video_{key}" if kind == "video" else key for kind, each in encoders for key in each.options)
        found[name] = {"modalities": list(dict(encoders)), "options": list(dict.fromkeys(options))}
    lines = (
        f"{name:18} {', '.join(each['modalities']):21} {' '.join(each['options'])}" for name, each in found.items()
    )
    report(args, found, f"{'model_type':18} {'takes':21} options", *map(str.rstrip, lines))
    return Exit.SUCCESS


def check(args: Args) -> Exit:
    """Compare a checkpoint's embeddings of your files with those of transformers in float32."""
    try:
        from mmproj.tools.reference import verdicts
    except ImportError as error:
        raise mmproj.ConfigError("checking needs transformers; install mmproj with its extra, [reference]") from error
    dtype, found = "float32" if args.dtype == "auto" else args.dtype, []
    for each in verdicts(args.model, args.files, args.device, dtype, **options_of(args)):
        found.append(
            each._asdict() | {"passed": each.passed, "error": each.error if math.isfinite(each.error) else None}
        )
        if not args.json:
            print("ok  " if each.passed else "FAIL", f"error {each.error:.1e}, allowed {each.bound:.1e}:", each.file)
    report(args, found)
    return Exit.SUCCESS if all(each["passed"] for each in found) else Exit.FAILURE


def inspect(args: Args) -> Exit:
    """Describe a model's graphs. Only --profile and --compare need its weights."""
    checkpoint = mmproj.open_checkpoint(args.model, args.revision)
    config = builders.with_options(checkpoint.config, dict(args.option))
    target = runtime.target_for(args.device, args.dtype, config.stored_dtype)
    modalities = (args.modality,) if args.modality else builders.modalities(config)
    how, facts = {"device": args.device, "dtype": args.dtype, "stop_after": args.phase}, dict[str, Any]()
    for modality in [choose_kind(args.input, modalities)] if args.input else modalities:
        graph, texts = builders.build_graph(config, modality), {"summary": mmproj.summary(config, modality)}
        if args.graph:
            texts["input_keys"] = "\n".join(graph.input_keys)
        if args.graph or (args.phase and not args.profile and not args.compare):
            texts["graph"] = str(mmproj.transform(graph, **how).hir if args.phase else graph.hir)
        if args.profile or args.compare:
            inputs = mmproj.graph_inputs(config, modality, args.input)
        if args.profile:
            texts["profile"] = str(mmproj.profile(mmproj.bind(graph, checkpoint, **how), *inputs))
        if args.compare:
            texts["compare"] = str(mmproj.compare(graph, checkpoint, *inputs, **how))
        if not args.json:
            print(*texts.values(), sep="\n")
        parameters = sum(map(math.prod, graph.hir.weights.values()))
        facts[modality] = texts | {
            "width": graph.output.width,
            "parameters": parameters,
            "input_keys": graph.input_keys,
        }
        target.rehearse(graph.hir)
    flaws = runtime.flaws(target.device)
    lines = (f"the plain op runs in the place of the kernel {kernel}: {flaw}" for kernel, flaw in flaws.items())
    report(args, {"model_type": config.model_type, "modalities": facts, "kernel_flaws": flaws}, *lines)
    return Exit.SUCCESS


def extract(args: Args) -> Exit:
    """Write a model's front end alone, as a folder that loads offline, or as ONNX files."""
    mmproj.extract(args.model, args.out, args.revision, format=args.format, dtype=args.dtype)
    nbytes = sum(path.stat().st_size for path in Path(args.out).expanduser().iterdir())
    report(args, {"nbytes": nbytes, "bundle": args.out}, f"{in_bytes(nbytes)}: {args.out}")
    return Exit.SUCCESS
