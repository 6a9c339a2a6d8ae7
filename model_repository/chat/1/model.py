from bulkhead.server.front import TritonPythonModel  # noqa: F401
