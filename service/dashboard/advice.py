"""What to do about a failed job, where its message leaves that open or speaks of the API and not of these pages."""

_AGAIN = "The fault was the service's and has been logged. Send the request again; if it fails again, tell an admin."
_CUT = "On Convert, check the model and name other inputs or outputs, to cut around these nodes."

ADVICE = {
    "unsupported_ops": f"{_CUT} Or add a .py file with a @maps function for each of their types.",
    "open_shape": "On Convert, drop the files again and fill in the marked sizes.",
    "not_constant": "Give the input that is named a value. On Convert, that is under “Make it a constant”.",
    "accuracy_not_reached": "On Convert, lower the least cosine, or raise the largest drop in top-1.",
    "bad_dataset": "`opforge dataset` makes one from a folder of images or .npy files. Then drop the files again.",
    "not_runnable": "Untick profiling and tuning, or choose a target that is verified natively.",
    "verification_not_run": "Choose a target that a worker can verify, or do not require verification.",
    "verification_failed": (
        "No artifact was kept. Under More options, try the reference kernels. If those pass, the fault is in a fast "
        "kernel: report it with this log. If a sample.npz was the oracle, check that it came from this very model."
    ),
    "build_crashed": "The log shows how far the build came. Try the reference kernels, and report this with the log.",
    **dict.fromkeys(("internal_error", "link_failed", "worker_lost"), _AGAIN),
}
