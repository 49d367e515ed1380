"""Advice in the pages' own words, where a message leaves it open or speaks of the API's keys and routes."""

import re

_AGAIN = "The fault was the service's and has been logged. Send the request again; if it fails again, tell an admin."
_CUT = "Press Convert again, and cut around these nodes in the graph."

# For a failed job, by its error's code.
ADVICE = {
    "unsupported_ops": f"{_CUT} Or add a .py file with a @maps function for each of their types.",
    "open_shape": "Press Convert again, and fill in the marked sizes.",
    "not_constant": "Give the input that is named a value. On Convert, that is under “Make it a constant”.",
    "accuracy_not_reached": "Press Convert again, and lower the least cosine, or raise the largest drop in top-1.",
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

# The JSON of an example runs to the end of its clause.
_EXAMPLE = r'"(?:inputs|dims)": [\[{].*?[\]}](?=$|[;.] |, or )'
# Applied in order. wording.js applies them too, so each must mean the same in JavaScript.
WORDING = [
    (r"^(?:options\.)?(?:files|inputs|outputs|config|source|options)(?:\[\d+\])?: ", ""),
    (r"^options\.", ""),
    (r"\. To map a type yourself[\s\S]*", ""),
    (r"\. GET /formats lists the node types that can, .* cut a model", ""),
    (r"; details\.nodes has all \d+", ""),
    (rf"send, for example, {_EXAMPLE}", "fill in each one's largest size"),
    (rf"a value, for example {_EXAMPLE}", "a value under “Make it a constant”"),
    (rf", (?:for example(?: with)?|as with) {_EXAMPLE}", ""),
    (r'give them as a "value" in "inputs"', "give them under “Make it a constant”"),
    (r'add a "value" to', "fill in the constant value of"),
    (r"so cut after it", "so start at a later tensor: pick one in the graph, or name it under “Start at”"),
    (r'name (its|other|the) "outputs"', r"name \1 outputs under “End at”"),
    (r'name those that you want in "outputs"', "name those that you want under “End at”"),
    (r'name it in "inputs"', "name it under “Start at”"),
    (r'\bin "inputs"', "under “Inputs and outputs”"),
    (r'a "max" in "dims" or "max_dynamic_size"', "a dimension's largest size, or the largest that the data decides"),
    (r'\bin "dims"', "under “Dynamic dimensions”"),
    (r'fit "dims"', "fit the dimensions' ranges"),
    (r'use "to": "onnx"', "choose ONNX as the result"),
    (r'use "to": "native"', "choose a C library as the result"),
    (r'"to": "native" can', "a C library can"),
    (r'another "to"', "another kind of result"),
    (r'name (?:its|the) "format"', "choose its format"),
    (r'add "format": "(\w+)"', r"choose the format \1"),
    (r'add "opset": (\d+)', r"set the opset to \1"),
    (r'another "opset"', "another opset"),
    (r'send "verify": \{"required": true\}', "set Verification to Required"),
    (r'the request has "verify": false', "verification was turned off"),
    (r'name it in "entry"', "name it under Entry"),
    (r'add "language": "tvm"', "set the language to TVM code"),
    (r'"language": "tvm"', "TVM code"),
    (r'send "op": (".*") in place of this file', r"choose \1 from the catalogue in place of this file"),
    (r'leave out "mean" and "std"', "clear its mean and its divisor"),
    (r'give "mean" and "std"', "give the mean and the divisor"),
    (r'leave out "preprocess"', "clear its preprocessing"),
    (r'leave out "dtype"', "keep the model's dtype"),
    (r'leave out "tune" or "kernels"', "clear the seconds of tuning, or choose the fastest kernels"),
    (r"leave this key out", "clear that setting"),
    (r"Leave this key out", "Clear that setting"),
    (r"see GET /ops", "see the catalogue"),
    (r"GET /ops lists", "The catalogue lists"),
    (r"in GET /workers", "on the Overview"),
    (r"GET /artifacts lists", "the Cache page lists"),
    (r"GET /(job|pipeline|token)s lists", r"the page of \1s lists"),
    (r"GET /steps lists", "`opforge pipeline steps` lists"),
    (r"DELETE /artifacts/\S+/pin first", "unpin it first"),
]


def in_page_words(message: str) -> str:
    for pattern, words in WORDING:
        message = re.sub(pattern, words, message)
    return message
