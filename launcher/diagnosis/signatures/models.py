"""Finding a model, and understanding its architecture and its tokenizer."""

from ..rules import Signature

SIGNATURES = (
    Signature(
        "model-gated",
        decisive="""
            {Cannot access|trying to access a} gated repo
            GatedRepoError
            Access to model * is restricted
            enable access to public gated repositories
            Your request to access model * {awaiting|rejected}
        """,
        clear="""
            {Invalid user token|Invalid credentials in Authorization header}
            Access Token * is expired
            LocalTokenNotFoundError
            {is a gated repository|is gated. You must be authenticated|you are not in the authorized list}
            {Token is required * but no token found|Invalid token passed|The token has been revoked}
            {HF_TOKEN|Hugging Face token|access token} * {is invalid|has expired|is not valid}
        """,
        likely="""
            {401|403} {Client Error|Unauthorized|Forbidden} * {huggingface|hf.co|resolve}
            {huggingface|hf.co} * {401 Unauthorized|403 Forbidden|status code 401|status code 403}
            model is private or does not exist; if you are accessing a gated model
            pull model manifest: {401|403}
            {status code|StatusCode|status|HTTP} {401|403} * {huggingface|hf.co}
            Client error {401|403} * {huggingface|resolve}
            {model|repo|repository} is private or does not exist
            Download failed * {401 Unauthorized|403 Forbidden}
            {HF API, response code|invalid http status code received|GET failed} {401|403}
            Client error {401 Unauthorized|403 Forbidden} for url & download
            pull model manifest: realm host * does not match
        """,
        generic="""
            {gated model|gated repo|gated repository} & !Repository Not Found
        """,
    ),
    Signature(
        "model-not-found",
        clear="""
            Repo id must {be in the form|use alphanumeric chars}
            {RepositoryNotFoundError|RevisionNotFoundError|Repository Not Found for url}
            is not a local folder and is not a valid model identifier
            is not a valid git identifier
            Incorrect path_or_model_id
            Invalid repository ID or local directory specified
            pull model manifest: file does not exist
            model * not found, try pulling it first
            {model path|model_path|modelWeightPath|model directory} * {not exist|doesn't exist|not found}
            failed to open GGUF file & !Permission denied
            model id is not exists or not a directory
            failed to open * gguf: No such file or directory
            {Revision Not Found for url|Invalid rev id|No such model}
            {NotExistError|model not found, try pulling}
            {model|checkpoint|local} {path|directory|dir|folder} * {does not exist|doesn't exist}
            {model|checkpoint|local} {path|directory|dir|folder} * is not a directory
            {invalid model name|invalid model reference|invalid model path}
        """,
        likely="""
            The model * does not exist $
            Error: model * not found
            No such file or directory * gguf
            The model * does not exist * NotFoundError
            {Model|model file|repository|repo} {was |is |}not found
            {The model|Model|repo} * {does not exist|not found} * {404|modelscope|on the Hub}
            {error loading model|gguf_init_from_file}: failed to open
            404 * {huggingface|hf.co} * api/models
            gguf: No such file or directory
            HF API, response code: 404
            pull model manifest * {tag is not available|not a valid quantization scheme}
            {modelWeightPath|model path} * {realpath parsing failed|is invalid}
        """,
        generic="""
            {model|repo|repository} * {does not exist|doesn't exist|not exists|could not be found}
            {cannot|could not|can't|unable to} {find|locate} {the |}model $
            HFValidationError
        """,
        weak="Can't load the configuration of",
    ),
    Signature(
        "hub-unreachable",
        clear="""
            {OfflineModeIsEnabled|outgoing traffic has been disabled}
            {huggingface.co|hf.co|hf-mirror.com|modelscope.cn} * {Max retries exceeded|Read timed out}
            Max retries exceeded with url: {/api/models|* resolve}
            pull model manifest * {dial tcp|timeout|certificate|connection reset|EOF|proxyconnect}
            {huggingface.co|hf.co|hf-mirror.com|modelscope.cn} * {Failed to resolve|ConnectTimeout}
            {huggingface.co|hf.co|hf-mirror.com|modelscope.cn} * {SSLError|ProxyError}
        """,
        likely="""
            {Name or service not known|Network is unreachable} * {huggingface|HTTPSConnection|hf.co}
            {ConnectError|URLError|NewConnectionError} * {Network is unreachable|Name or service not known}
            {couldn't|could not|cannot|failed to|unable to} connect to * {huggingface.co|hf.co|hf-mirror.com}
            We couldn't connect to * to load
            LocalEntryNotFoundError
            {CERTIFICATE_VERIFY_FAILED|Unable to connect to proxy|Cannot connect to proxy}
            error sending request for url * huggingface
            {huggingface.co|hf.co|registry.ollama.ai} * {timed out|timeout|no such host|connection refused}
            {429|500|502|503|504} {Client|Server} Error * huggingface
            Could not resolve host
            Error: max retries exceeded
            {huggingface.co|hf.co|registry.ollama.ai} * connection reset
            CAS service error
            {Temporary failure in name resolution|NameResolutionError|getaddrinfo failed} & !c10d & !gloo
            {httpx|httpcore|httpx2}.{ConnectError|ConnectTimeout|ReadTimeout|ProxyError} & huggingface_hub
            requests.exceptions.{ConnectionError|ConnectTimeout|ReadTimeout} & huggingface_hub
            requests.exceptions.{SSLError|ProxyError} & huggingface_hub
            {ChunkedEncodingError|IncompleteRead|RemoteProtocolError} & {huggingface_hub|modelscope}
            {huggingface.co|hf.co} * {dial tcp|TLS handshake|x509|unreachable}
            {registry.ollama.ai|cloudflarestorage.com} * {dial tcp|TLS handshake|x509|unreachable}
            {cannot|couldn't} find * in the {local cache|disk cache|cached files}
            Cannot find an appropriate cached snapshot folder
            {An error occurred while downloading using hf_transfer|Failed too many failures in parallel}
            {Server error|Client error 429} * {huggingface.co|hf.co}
            {curl_easy_perform() failed|HTTPLIB failed}
            {Tunnel connection failed|failed to lookup address information}
            pull model manifest: {429|500|502|503|504}
            pull model manifest * {stream error|no such host|network is unreachable|connection refused}
            {Couldn't resolve host|cannot make GET request}
            {huggingface.co|hf.co} * {Dns Failed|Connection Failed|Network Error}
            HTTP status server error * {huggingface.co|hf.co}
            error downloading or loading vocab file
        """,
        generic="""
            offline mode is enabled
        """,
        warning="""
            {request|attempt} * failed: Get * {dial tcp|TLS handshake timeout} & {/manifests/|/blobs/}
        """,
    ),
    Signature(
        "architecture-unsupported",
        clear="""
            does not recognize this architecture
            {unknown|unsupported} model {architecture|architectures|type}
            unsupported architecture & !gpu architecture
            {architecture|architectures|model_type|model type} * {is|are} not {yet |currently |}supported
            architecture * not supported yet
            {Error|ValueError|NotImplementedError} * Model type * not supported
            Could not {find model architecture|determine model type}
            has no {vLLM|SGLang} implementation
            Unrecognized configuration class * for this kind of AutoModel
            {Can not found rewrite|Could not find rewrite} for
            model is not supported by your version of Ollama
            unknown projector type
            {not|doesn't} support {the |this |}{model architecture|model type|model_type|architecture}
            {unknown|unrecognized} {gguf |}{model_type|architecture} & !gpu architecture & !Unknown CUDA arch
            invalid {gguf |}{model_type|architecture} & !gpu architecture & !Unknown CUDA arch
            {ForCausalLM|ForConditionalGeneration} * {not supported|unsupported}
            {ForCausalLM|ForConditionalGeneration} * {not compatible with vLLM|not registered}
            {Unsupported|unknown|not support|KeyError:} * {ForCausalLM|ForConditionalGeneration} $
            {turbomind does not support|No model architectures are specified}
            GGUF model with architecture * is not supported
            model * requires a newer version of Ollama
            No module named {atb_llm|mlx_lm|mlx_vlm}.models & !models.cache & !models.base
        """,
        likely="""
            Unrecognized model in
            KeyError & in __getitem__ & configuration_auto.py
            {Unknown RoPE scaling type|rope_scaling must be a dictionary with}
            is not supported by turbomind
            sharded is not supported for {AutoModel|this model}
            wrong number of tensors; expected
            {Model type|model_type} * not supported
            KeyError & CONFIG_MAPPING[
            {Could not find|Cannot find} * {ForCausalLM|ForConditionalGeneration|model module} * in
            {Unrecognized configuration class|Unsupported model $|unsupported model:}
            error loading model hyperparameters
            {unknown|unsupported|unrecognized} {rope_type|rope type|rope scaling}
            {unknown|unsupported|unrecognized} {rope_scaling|activation function}
            {Can't get|can not find} * {model|policy} * {for|from} * {arch|architecture|model_type}
            Could not find * {model|policy} * {for|from} * {arch|architecture|model_type}
            model may be incompatible with your version of Ollama
            is not supported. The supported {models|architectures} are
            AutoTP not supported for model
            hf-to-gguf: Model * is not supported
        """,
        generic="""
            {model|architecture|architectures} {is |are |}{not supported|not yet supported|unsupported}
            {unsupported|unknown|unrecognized} * {architecture|architectures}
            {unsupported|unknown} model
            {not a supported model|text-generation only supports}
        """,
    ),
    Signature(
        "remote-code-required",
        decisive="""
            # These tokenizers come with their models, and no release of transformers has them.
            Tokenizer class {QWen|Baichuan|ChatGLM|ChatGLM4|InternLM|InternLM2|Yi}Tokenizer does not exist
            Tokenizer class {ReplitLM|CodeGen25|Xgen|TikToken|Skywork|Orion}Tokenizer does not exist
        """,
        clear="""
            requires you to execute the * file in that repo
            {pass|set|setting|use|using|requires} * trust_remote_code=True * {allow|remove this error}
            consider {setting|using} * trust_remote_code
            {requires|needs} {--trust-remote-code|trust_remote_code}
            requires you to execute {custom |}code
            {pass|set|add} {the |}{argument |option |flag |}trust_remote_code * {to|if|when|flag}
            {use|specify|enable} {the |}{argument |option |flag |}trust_remote_code * {to|if|when|flag}
            {ValueError|RuntimeError|OSError} * contains custom code which must be executed
            EOFError & Do you wish to run the custom code
        """,
        generic="""
            {pass|set|setting|add|use|enable|requires|require} * trust_remote_code
        """,
        weak="""
            Do you wish to run the custom code? [y/N] $
            # The question may have been answered, so any error after it matters more.
            contains custom code which must be executed
        """,
    ),
    Signature(
        "chat-template-missing",
        clear="""
            default chat template is no longer allowed
            chat_template is not set
            {does not|doesn't} have a chat template
            Template error: template not found
            not configured with a chat_template
            using base template to handle chat task
            {has no|without a|has no HF|does not define a|does not provide a|does not contain a} chat template
            {must|please} {provide|specify|supply} {a |}chat template
            Cannot use {apply_chat_template|chat template functions} because
        """,
        likely="""
            {Error|ValueError|RuntimeError} * {no chat template|chat template is missing}
            {Error|ValueError|RuntimeError} * chat template * {not found|not defined|is required}
            chat template * {is not registered|has not been loaded|is not a built-in template name}
            Chat completions are disabled because a prompt template is not set
            ChatTemplateResolutionError
            Error * does not support chat $
        """,
        generic="""
            {chat template|chat_template} * {missing|not set|is None|not available|not provided|not specified}
            {missing|no} chat template
        """,
    ),
    Signature(
        "tokenizer-broken",
        clear="""
            did not match any variant of untagged enum
            Tokenizer class * does not exist or is not currently imported
            Couldn't instantiate the backend tokenizer
            {sentencepiece_processor.cc|could not parse ModelProto}
            {unknown pre-tokenizer type|error loading model vocabulary|cannot find tokenizer merges}
            BPE pre-tokenizer was not recognized
            {Converting|Conversion} from {Tiktoken|SentencePiece and Tiktoken} failed
            _pad() got an unexpected keyword argument padding_side
            object has no attribute {sp_model|sp_tokenizer|added_tokens_decoder|_added_tokens_decoder}
            Tokenizer class * {not currently imported|was not found}
            {unknown|unsupported|unrecognized} tokenizer {type|model|name|class}
            {unknown tokenizer|tokenizer.ggml.tokens * not found|cannot find tokenizer vocab}
            Error parsing line * in * {tokenizer.model|tiktoken}
        """,
        likely="""
            Can't load tokenizer for
            TypeError: not a string
            {Unable to load vocabulary from file|in load_tiktoken_bpe}
            {No such file or directory|Not found|Could not find} * {tokenizer.model|tokenizer.json|vocab.json}
            to build an AutoTokenizer
            Exception & TokenizerFast.from_file
            {Tokenizer|TokenizerFast|TokenizersBackend} {object |}has no attribute
            {property|can't set attribute} * {Tokenizer object has no setter|eos_token|pad_token}
            {tokenizer.json|tokenizer.model|tokenizer_config.json} * {not found|not exist|missing}
            {vocab.json|merges.txt} * {not found|not exist|missing}
            {Can't find a vocabulary file|No tokenizer file found}
            The backend tokenizer is not correctly initialized
            {expected str, bytes or os.PathLike|path should be string} * NoneType & {vocab_file|merges_file}
            {JSONDecodeError|expected value at line} & {tokenization_utils_base.py|tokenization_auto.py}
            EOF while parsing & {tokenization_utils_base.py|tokenization_auto.py}
            Vocab size mismatch
            {Non-consecutive added token|Wrong index found for * should be|piece id is out of range}
            piece must not include null character
            GGML_ASSERT * id_to_token.size() == * token_to_id.size()
        """,
        generic="""
            {failed|unable|cannot|can't} * {load|loading|build|create|find|parse} * tokenizer
            {could not|couldn't|error} * {load|loading|build|create|find|parse} * tokenizer
            tokenizer * {init failed|is not supported|not found|is missing|is invalid|is corrupted}
        """,
        weak="""
            The tokenizer could not be loaded
            {Failed to|Unable to|Could not|Cannot} {load|initialize|init} {the |}tokenizer
            {Unsupported tokenizer type|Cannot get the vocabulary of the tokenizer}
            {TypeError|KeyError|AttributeError|RecursionError} & tokenization_utils_base.py * _from_pretrained
            {TypeError|AttributeError} & {tokenizer_class_from_name|convert_slow_tokenizer.py}
            {ValueError|Exception|AssertionError} & tokenization_utils_base.py * _from_pretrained
        """,
    ),
)
