"""trtexec's command lines: the flags that `build` takes as they are, and what to say about each of the others."""

import argparse
import re
from collections.abc import Container, Iterable

_NO_BUILDER_SETTING = "this setting of the builder is not offered; TensorRT's default applies"
_ADVICE = {
    "fp16 bf16": "an engine's precision is chosen when it is built: give it to `tensoracle build`",
    "best": "networks are strongly typed, so choose one precision: `tensoracle build --fp16` or --bf16",
    "fp8 int8 int4": "networks are strongly typed: quantise the model first, so that it has QuantizeLinear nodes",
    "precisionConstraints layerPrecisions layerOutputTypes": "use `tensoracle build --fp16 --keep-fp32 PATTERN`",
    "calib calibProfile minShapesCalib optShapesCalib maxShapesCalib": (
        "there is no calibration: quantise the model first, so that it has QuantizeLinear nodes"
    ),
    "inputIOFormats outputIOFormats directIO": "inputs and outputs are row-major, in the model's own types",
    "onnx": "give the model to `tensoracle build`, and then the engine's name to `run` or `bench`",
    "uff uffInput uffNHWC deploy model": "only ONNX files are read: convert the model to ONNX",
    "workspace": "use `tensoracle build --workspace-limit`, with a unit, as in 1024MiB",
    "explicitBatch": "every batch axis is explicit; leave it out",
    "batch maxBatch": "the batch is an axis of the inputs: give it with --shapes",
    "profile": "use `tensoracle build --add-profile NAME:MIN/OPT/MAX` for each profile after the first",
    "useProfile": "the first profile that takes the inputs' shapes is used: choose with --shapes",
    "plugins staticPlugins dynamicPlugins": "use --plugin FILE",
    "setPluginsToSerialize ignoreParsedPluginLibs": "use --plugin FILE; libraries are shipped beside the engine",
    "hardwareCompatibilityLevel": "use `tensoracle build --hardware-compatibility ampere_plus`",
    "computeCapabilities": "use `tensoracle build --compute-capabilities 86,89`",
    "cpuOnly useGpu": "TensorRT-RTX builds with no GPU as it is; --compute-capabilities names the targets",
    "timingCacheFile noBuilderCache errorOnTimingCacheMiss noCompilationCache runtimeCacheFile": (
        "timings and compiled kernels are kept in the cache folder, which --cache-dir names; leave it out"
    ),
    "refit refitFromOnnx dumpRefit timeRefit stripWeights stripAllWeights weightless": (
        "use `tensoracle build --refittable`, and a build with new weights is refitted; weights are never stripped"
    ),
    "allowWeightStreaming weightStreamingBudget": "weights are not streamed: they must fit the GPU",
    "useDLACore allowGPUFallback buildDLAStandalone layerDeviceTypes adjustForDLA reportCapabilityDLA "
    "uint8AsymmetricQuantizationDLA": "engines run on the GPU; DLA is not supported",
    "safe consistency restricted safetyPlugins dumpKernelText remoteAutoTuningConfig": (
        "TensorRT's safety runtime is not supported"
    ),
    "useRuntime leanDLLPath tempdir tempfileControls": (
        "the installed backend is the runtime; TENSORACLE_BACKEND=lean chooses the lean one"
    ),
    "runtimePlatform": "engines are built for this platform only",
    "sparsity tacticSources maxTactics avgTiming minTiming heuristic maxAuxStreams preview pi pluginInstanceNorm "
    "enablePluginOverride monitorMemory distributiveIndependence decomposableAttentions tilingOptimizationLevel "
    "l2LimitForTiling": _NO_BUILDER_SETTING,
    "setBuildRoute helpBuildRoute tuneBuildRoutes tuneBuildRouteFile tuningSearch tuningTimeOut tuningCacheFile "
    "tuningResultFile saveAllEngines continue dryRun": "there is no tuning loop; try --optimization-level",
    "loadEngine": "give the engine as the first argument of `tensoracle run` or `tensoracle bench`",
    "asyncFileReader timeDeserialize": "an engine's file is mapped into memory, and its load is not measured here",
    "getPlanVersionOnly dumpOptimizationProfile": "use `tensoracle cache show ENGINE`",
    "loadInputs": "give `tensoracle run` or `bench` an .npz file, or NAME=FILE.npy, after the engine",
    "exportOutput dumpOutput dumpRawBindingsToFile": "use `tensoracle run ENGINE INPUTS -o outputs.npz`",
    "loadRefOutputs refPair accuracyAlgorithm accuracyThreshold": (
        "use `tensoracle compare` on the outputs of `tensoracle run`, or `tensoracle build --sample`"
    ),
    "markDebug markUnfusedTensorsAsDebugTensors saveDebugTensors saveAllDebugTensors": (
        "use `tensoracle debug`, or make the tensor an output with `tensoracle build --outputs NAME`"
    ),
    "dumpProfile exportProfile separateProfileRun dumpLayerInfo exportLayerInfo profilingVerbosity nvtxMode": (
        "use `tensoracle bench --layers`, with --json or --trace FILE for a file"
    ),
    "iterations": "use `tensoracle bench --iterations N`",
    "duration": "use `tensoracle bench --duration SECONDS`",
    "warmUp": "use `tensoracle bench --warmup SECONDS`, which is not in milliseconds",
    "avgRuns percentile exportTimes": "`tensoracle bench --json` gives the mean and the percentiles",
    "noDataTransfers": "use `tensoracle bench --no-transfers`",
    "includeDataTransfers": "`tensoracle bench` includes them unless it is given --no-transfers",
    "useCudaGraph rtxCudaGraphStrategy": "CUDA graphs are used by default; leave it out",
    "noCudaGraph": "use `tensoracle bench --no-cuda-graphs`",
    "streams infStreams threads exposeDMA sleepTime idleTime useSpinWait noSpinWait": (
        "`tensoracle bench` measures one call at a time, back to back, as Execution.run makes it"
    ),
    "useManagedMemory persistentCacheRatio allocationStrategy specializeStrategyDS": (
        "the runtime chooses its memory and its kernels itself; leave it out"
    ),
    "minShapes optShapes maxShapes saveEngine memPoolSize stronglyTyped noTF32 skipInference buildOnly vc "
    "versionCompatible excludeLeanRuntime builderOptimizationLevel": "it is a flag of `tensoracle build`",
    "shapes": "it is a flag of `tensoracle build` and `tensoracle bench`",
}
ADVICE = {f"--{flag}": advice for flags, advice in _ADVICE.items() for flag in flags.split()}


def advice_for(arguments: Iterable[str], known: Container[str]) -> list[str]:
    """A line for each of trtexec's flags among `arguments` that the command does not take."""
    lines = {}
    for argument in arguments:
        if argument == "--":
            break
        flag = argument.partition("=")[0]
        if flag in ADVICE and flag not in known:
            lines[flag] = f"{flag}: {ADVICE[flag]}"
    return list(lines.values())


def workspace_pool(text: str) -> int:
    """The bytes of `--memPoolSize=workspace:1024`. A bare number is MiB, and every unit is a power of two."""
    sizes = []
    for item in filter(None, map(str.strip, text.split(","))):
        pool, _, size = item.partition(":")
        if pool in ("dlaSRAM", "dlaLocalDRAM", "dlaGlobalDRAM", "tacticSharedMem"):
            raise argparse.ArgumentTypeError(f"only the pool 'workspace' can be limited here, not {pool!r}")
        match = re.fullmatch(r"([0-9]{1,18}\.?[0-9]*|\.[0-9]+) ?(?:([kmg])(?:ib)?|(b))?", size.lower())
        if pool != "workspace" or match is None:
            raise argparse.ArgumentTypeError(
                f"{item!r} is not workspace:SIZE, with MiB or a unit: B, K, M or G"
            )
        sizes.append(int(float(match[1]) * 1024 ** "bkmg".index(match[2] or match[3] or "m")))
    if not sizes:
        raise argparse.ArgumentTypeError("it is empty; write workspace:SIZE")
    return sizes[-1]
