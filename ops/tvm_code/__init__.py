"""Sources that are real Python on TVM. Nothing here runs one: that is for `workers.tvm_code`, in the sandbox."""
