"""What `abele check` knows about names, beyond what it can see by looking at the packages."""

from abele.run.site.sitecustomize import REMOVED

#: The packages that Abele provides.
PACKAGES = ("poptorch", "popart", "popdist", "libpvti")

_REPORT = "It needs Poplar. abele.report(model) shows where time and memory go."
_REWRITE = "Abele does not provide it. Rewrite this part with poptorch or popart."

#: Other parts of Graphcore's software, with the remedy.
ABSENT_MODULES = {
    **dict.fromkeys(("popxl", "popxl_addons", "poprt", "popef", "model_runtime"), _REWRITE),
    **dict.fromkeys(("tensorflow.python.ipu", "ipu_tensorflow_addons", "keras.ipu"), _REWRITE),
    **dict.fromkeys(("pva", "gcprofile"), _REPORT),
    "gcipuinfo": "It monitors IPUs. Remove it.",
}

_BUILDS = "It builds Poplar ops that Abele has. Install it and run the program within `abele run`."
PUT_BACK = "It has been removed, and `abele run` puts it back."

#: Names that work only within `abele run`, with the reason.
WITHIN_RUN = {
    **dict.fromkeys(("poptorch_experimental_addons", "besskge", "optimum.graphcore.quantization"), _BUILDS),
    **{f"{module}.{name}": PUT_BACK for module, names in REMOVED.items() for name in names.split()},
}

#: Functions and methods that exist and always raise, by package, with the remedy.
REFUSED_CALLS = {
    "poptorch": {
        "cycleCount": "There are no IPU cycles. Use getLatency() or abele.report(model).",
        "getIpuTensorId": "Use getTensorNames() on the compiled model.",
        "importPoptorchMetadataFromFile": "Open saved models with poptorch.load or loadExecutable.",
    },
    "popart": {
        **dict.fromkeys(("getCycleCount", "getReport", "getSummaryReport", "getSerializedGraph", "getIr"), _REPORT),
        "initializePoplarDebugInfo": _REPORT,
        "connectStreamToCallback": "It needs Poplar. Use PyStepIOCallback.",
    },
}

PORTING = "Register a replacement in Python or C++: see docs/custom-ops.md."
