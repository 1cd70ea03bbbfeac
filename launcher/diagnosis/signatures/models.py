"""Finding a model, and understanding its architecture and its tokenizer."""

from ..rules import Signature

SIGNATURES = (
    Signature(
        "model-gated",
        decisive="""
            hub           {Cannot access gated repo|GatedRepoError}
            transformers  trying to access a gated repo
            report        {is restricted. You must have access|enable access to public gated repositories}
        """,
        clear="""
            hub           {Invalid user token|Invalid credentials in Authorization header}
            hub           {LocalTokenNotFoundError|Token is required * but no token found}
            transformers  is a gated repository
        """,
        likely="""
            report        model is private or does not exist
        """,
        weak="""
            guess         {401 Client Error|401 Unauthorized|403 Forbidden} * huggingface
            guess         {HF API * 401|HF API * 403|pull model manifest: 401}
        """,
    ),
    Signature(
        "model-not-found",
        clear="""
            hub           Repo id must {be in the form|use alphanumeric chars}
            hub           {RepositoryNotFoundError|RevisionNotFoundError|Repository Not Found for url}
            transformers  is not a local folder and is not a valid model identifier
            transformers  {is not a valid git identifier|Incorrect path_or_model_id}
            vllm          Invalid repository ID or local directory specified
            ollama        {pull model manifest: file does not exist|model * not found, try pulling it first}
            llama.cpp     failed to open GGUF file & !Permission denied
            mindie        model id is not exists or not a directory
        """,
        generic="""
            guess         {model|repo|repository} * {does not exist|not found}
            guess         No such file or directory * gguf
        """,
        weak="""
            transformers  Can't load the configuration of
            vllm          The model * does not exist
            ollama        invalid model name
            guess         {gguf: No such file or directory|HF API * 404}
        """,
    ),
    Signature(
        "hub-unreachable",
        clear="""
            hub           {OfflineModeIsEnabled|outgoing traffic has been disabled}
            urllib3       Max retries exceeded with url & {huggingface.co|hf-mirror.com}
            urllib3       Max retries exceeded with url & {api/models|modelscope.cn}
        """,
        likely="""
            transformers  {We couldn't connect to * to load|couldn't find * in the cached files}
            hub           {LocalEntryNotFoundError|Cannot find an appropriate cached snapshot folder}
            hub           An error occurred while downloading using hf_transfer
            libc          {Temporary failure in name resolution|Network is unreachable} & {huggingface|hf.co}
            urllib3       {NameResolutionError|Unable to connect to proxy|IncompleteRead} & huggingface
            requests      {ConnectionError|ConnectTimeout|ReadTimeout|SSLError|ProxyError} & huggingface_hub
            transformers  httpx.ConnectError & huggingface_hub
            hub           {httpx2.ConnectError|RemoteProtocolError} & huggingface_hub
            llama.cpp     {HTTPLIB failed|cannot make GET request}
            report        CAS service error
        """,
        weak="""
            guess         {huggingface.co|registry.ollama.ai} * {timed out|timeout|no such host}
            guess         {CERTIFICATE_VERIFY_FAILED|Could not resolve host|max retries exceeded $}
            guess         {error sending request for url|Server Error|Too Many Requests} * huggingface
            guess         pull model manifest * {dial tcp|timeout|certificate|EOF}
        """,
    ),
    Signature(
        "architecture-unsupported",
        clear="""
            transformers  {does not recognize this architecture|architecture * not supported yet}
            transformers  Unrecognized configuration class * for this kind of AutoModel
            llama.cpp     {unknown model architecture|unsupported model architecture|unknown projector type}
            vllm          {architectures * are not supported|has no vLLM implementation}
            vllm          {No model architectures are specified|model type * is not supported}
            sglang        has no SGLang implementation
            tgi           {Unsupported model type|Could not determine model type}
            lmdeploy      {Could not find model architecture|Can not found rewrite for}
            lmdeploy      turbomind does not support
            mlx           Model type * not supported
            report        requires a newer version of Ollama
            guess         No module named atb_llm.models
        """,
        likely="""
            transformers  {Unrecognized model in|Unrecognized configuration class}
            python        KeyError & {CONFIG_MAPPING|configuration_auto.py}
            vllm          {Unknown RoPE scaling type|Cannot find * model module}
            tgi           {rope_scaling must be a dictionary with|sharded is not supported for}
            lmdeploy      is not supported by turbomind
            llama.cpp     {wrong number of tensors; expected|error loading model hyperparameters}
            llama.cpp     {key not found in model|too many tensors created|missing tensor info mapping for}
            llama.cpp     key * has wrong {type * but expected type|array length}
            llama.cpp     {Failed to detect model architecture|Architecture * not supported $}
            lmdeploy      Unsupported rope type
            vllm          Unparsed {yarn|dsa} config
            ollama        {model may be incompatible with your version of Ollama|unsupported architecture}
            deepspeed     AutoTP not supported for model
        """,
        generic="""
            guess         {unsupported|unknown|unrecognized} * {architecture|model}
            guess         {model|architecture} is not supported
            guess         {KeyError|not support} * {ForCausalLM|ForConditionalGeneration} $
            guess         {ForCausalLM|ForConditionalGeneration} * not {supported|compatible}
        """,
        weak="""
            guess         {Model * is not supported|is not supported. The supported models are}
            # A tensor for which the engine has no place: a newer variant's, or one under another name.
            vllm          {There is no module or parameter named|Attempted to load nested weight}
            python        KeyError: * {weight|bias} $
            python        KeyError & params_dict
            llama.cpp     {Can not map tensor|Unprocessed experts}
            torch         Unexpected key(s) in state_dict & !Missing key(s) in state_dict
            report        Received * parameters not in model
            # The engine reads a key that this config does not have, or spells otherwise.
            python        AttributeError * Config object has no attribute
            python        KeyError: {factor|beta_fast|beta_slow|rope_theta|rope_type|mscale} $
            python        KeyError: {original_max_position_embeddings|low_freq_factor|short_factor} $
        """,
    ),
    Signature(
        "config-invalid",
        clear="""
            hub           {StrictDataclassFieldValidationError|StrictDataclassClassValidationError}
            vllm          {Found conflicts between rope_type|Failed to load mistral * config for model}
        """,
        weak="""
            llama.cpp     could not find any of
            ollama        {parse config.json|cannot unmarshal * into Go struct field}
            transformers  Missing required keys in {rope_scaling|rope_parameters}
            vllm          rope_scaling should have a rope_type key
        """,
    ),
    Signature(
        "remote-code-required",
        decisive="""
            # These tokenizers come with their models, and no release of transformers has them.
            guess         Tokenizer class {QWen|Baichuan|ChatGLM}Tokenizer does not exist
        """,
        clear="""
            transformers  requires you to execute {the * file in that repo|custom code}
            transformers  pass the argument trust_remote_code=True
            vllm          consider setting trust_remote_code
            python        EOFError & Do you wish to run the custom code
        """,
        generic="""
            guess         {pass|set|enable|requires} * trust_remote_code
        """,
        weak="""
            transformers  Do you wish to run the custom code? [y/N] $
            # The question may have been answered, so any error after it matters more.
            transformers  contains custom code which must be executed
        """,
    ),
    Signature(
        "chat-template-missing",
        clear="""
            vllm          {default chat template is no longer allowed|ChatTemplateResolutionError}
            transformers  {chat_template is not set|does not have a chat template}
            report        Template error: template not found
            mindie        not configured with a chat_template
            lmdeploy      using base template to handle chat task
        """,
        likely="""
            lmdeploy      chat template * is not registered
            sglang        is not a built-in template name
            ollama        does not support chat $
        """,
        generic="""
            guess         {chat template * missing|chat template is None|no chat template}
        """,
    ),
    Signature(
        "tokenizer-broken",
        decisive="""
            # transformers knows the model, and has no tokenizer class for its files.
            transformers  KeyError: class transformers.models * Config & tokenization_auto.py
        """,
        clear="""
            tokenizers    did not match any variant of untagged enum
            transformers  Tokenizer class * does not exist or is not currently imported
            transformers  Couldn't instantiate the backend tokenizer
            transformers  Converting from * Tiktoken failed
            sentencepiece could not parse ModelProto
            llama.cpp     {unknown pre-tokenizer type|error loading model vocabulary|unknown tokenizer}
            llama.cpp     {cannot find tokenizer merges|BPE pre-tokenizer was not recognized}
            llama.cpp     {cannot find tokenizer vocab|No tokenizer file found in the directory}
            llama.cpp     {Index out of array bounds for scores|Unknown tokenizer merges format}
            ollama        {unknown tokenizer format|could not parse tokenizer merges}
            mistral       No tokenizer file found
            mistral       {Unknown version: * tekken|Special tokens not found in|Unrecognized tokenizer file}
            vllm          This model requires --tokenizer-mode mistral
            report        _pad() got an unexpected keyword argument padding_side
            report        object has no attribute sp_model
        """,
        likely="""
            transformers  {Can't load tokenizer for|Unable to load vocabulary from file}
            transformers  to build an AutoTokenizer
            python        JSONDecodeError & tokenization_auto.py
            tokenizers    Exception: {EOF while parsing|expected value at line} * column
            guess         expected str, bytes or os.PathLike object, not NoneType & {vocab_file|merges_file}
            sentencepiece {piece id is out of range|piece must not include null character}
            guess         TypeError: not a string
            llama.cpp     GGML_ASSERT * id_to_token.size() == * token_to_id.size()
        """,
        generic="""
            guess         {Tokenizer|TokenizerFast|TokenizersBackend} {object |}has no attribute
            guess         {failed to|could not|cannot} {load|build} * tokenizer
            guess         {No such file or directory|not found} * {tokenizer.model|tokenizer.json}
        """,
        weak="""
            stoker        The tokenizer could not be loaded
            vllm          Failed to load the tokenizer
            lmdeploy      Failed to load tokenizer
            mindie        Failed to init tokenizer
            guess         {TypeError|KeyError|JSONDecodeError} & tokenization_utils_base.py * _from_pretrained
        """,
    ),
)
