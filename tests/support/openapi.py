"""Hold real replies to the OpenAPI document."""

import copy
import re
from functools import cache

import jsonschema_rs

# A reply that has one of these must have it documented.
OWN_HEADERS = ("Location", "Retry-After", "X-Opforge-Job", "X-Opforge-Cached")


class Reference:
    """`seen` has the method, path and status of each reply that was checked."""

    def __init__(self, document):
        self.document, self.seen = document, set()
        self._components = copy.deepcopy(document["components"])
        # The document leaves room for later keys, but today's must all be in it.
        for schema in self._components["schemas"].values():
            schema.setdefault("additionalProperties", False)
        self._validator = cache(self._make_validator)

    @classmethod
    def watching(cls, http):
        """It checks every later reply to this client."""
        reference = cls(http.get("/openapi.json").json())
        http.event_hooks["response"].append(reference.check)
        return reference

    def operations(self):
        return [(method, path, each) for path, all_ in self.document["paths"].items() for method, each in all_.items()]

    def _make_validator(self, method, path, status):
        schema = self.document["paths"][path][method]["responses"][status]["content"]["application/json"]["schema"]
        return jsonschema_rs.Draft202012Validator(schema | {"components": self._components}, validate_formats=True)

    def check(self, reply):
        method, sent = reply.request.method.lower(), reply.request.url.path
        for verb, path, _ in self.operations():
            if verb == method and re.fullmatch(
                re.sub("{.*?}", "[^/]+", path.replace("files/{name}", "files/.+")), sent
            ):
                self.check_as(method, path, reply)

    def check_as(self, method, path, reply):
        status, media_type = str(reply.status_code), reply.headers.get("content-type", "").partition(";")[0]
        place, responses = f"{method} {path} {status}", self.document["paths"][path][method]["responses"]
        assert status in responses, f"{place} is not documented"
        content, headers = responses[status].get("content", {}), responses[status].get("headers", {})
        assert media_type in (content or [""]) or "*/*" in content, f"{place} has no {media_type}"
        assert not [name for name in OWN_HEADERS if name in reply.headers and name not in headers], place
        if media_type == "application/json" and media_type in content:
            reply.read()
            faults = self._validator(method, path, status).iter_errors(reply.json())
            assert not [f"{fault.instance_path}: {fault.message[-300:]}" for fault in faults], place
        self.seen.add((method, path, status))
