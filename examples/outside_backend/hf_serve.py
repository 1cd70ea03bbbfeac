"""A backend from outside Stoker, for Hugging Face's `transformers serve`.

Install this folder beside Stoker, then run: serve MODEL --backend hf-serve
"""

from launcher.backend import Api, Backend, Job, Launch, PythonNeeds, Setup, Site, Support, options, require


class HfServe(Backend):
    name = "hf-serve"
    kinds = ("cpu", "cuda")
    speed = -1  # behind the built-in engines
    api = Api(lacks=frozenset({"n", "echo", "logprobs", "top_logprobs", "response_format"}))

    def support(self, job: Job) -> Support:
        require.not_gguf(job)
        require.architecture(job, job.model.architecture, is_supported=job.model.native)
        require.quantization(job, is_supported=False)
        accepts = ("transformers>=5.27", "torch", "fastapi", "openai", "uvicorn")
        needs = PythonNeeds.from_extras(job, ("engine",), accepts, distribution="stoker-hf-serve")
        return Support(needs, most_devices=1, dequantize=bool(job.model.weights.quantization))

    def launch(self, job: Job, support: Support, setup: Setup, site: Site) -> Launch:
        program = str(site.environment.executable.with_name("transformers"))
        flags = options(host="127.0.0.1", port=site.port, device=setup.device.kind, dtype=setup.dtype)
        command = (program, "serve", str(site.model), *flags, *job.settings.engine_args)
        return Launch(command, model_name=str(site.model))
