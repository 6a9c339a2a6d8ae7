from bulkhead.server.llm import TritonPythonModel  # noqa: F401
