from bulkhead.server.render import TritonPythonModel  # noqa: F401
