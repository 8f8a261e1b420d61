# The bases of `release`, under vLLM.
extends: release
name: vllm
default_variant: cuda

engine: {recipe: vllm}

runtime:
  entrypoint: [vllm, serve]
  healthcheck:
    # Unlike urllib, this goes through no proxy.
    command:
      - python
      - -c
      - >-
        import http.client as h; c = h.HTTPConnection("127.0.0.1", 8000);
        c.request("GET", "/health"); exit(c.getresponse().status != 200)
    start_period: 30m
  check: null
