# Upstream compiles everything at -O3, file by file. Most of that time goes into code that is not hot, and into
# the same headers and templates again and again. ggml, which does the arithmetic, is left as it is.

# Compiles the target's sources whose path matches `pattern` as one file.
function(stoker_join target group pattern)
    get_target_property(folder ${target} SOURCE_DIR)
    get_target_property(sources ${target} SOURCES)
    list(FILTER sources INCLUDE REGEX "(${pattern})\\.cpp$")
    list(TRANSFORM sources PREPEND "${folder}/" REGEX "^[^/]")
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
    set_source_files_properties(${sources} TARGET_DIRECTORY ${target}
        PROPERTIES SKIP_UNITY_BUILD_INCLUSION OFF UNITY_GROUP ${group})
endfunction()

function(stoker_optimise target level)
    get_target_property(folder ${target} SOURCE_DIR)
    list(TRANSFORM ARGN PREPEND "${folder}/")
    set_source_files_properties(${ARGN} TARGET_DIRECTORY ${target} PROPERTIES COMPILE_OPTIONS ${level})
endfunction()

function(stoker_quick_build)
    foreach(target llama llama-common mtmd server-context llama-server-impl cpp-httplib)
        target_compile_options(${target} PRIVATE -O1 -w)
    endforeach()
    # These loop over the vocabulary, the cache or an image's pixels.
    stoker_optimise(llama -O3 llama-sampler.cpp llama-grammar.cpp llama-kv-cache.cpp)
    stoker_optimise(llama-common -O3 sampling.cpp)
    stoker_optimise(mtmd -O3 mtmd-image.cpp)
    stoker_optimise(llama -O0 unicode-data.cpp)

    # Files whose private names clash are in different groups.
    stoker_join(llama early_models "models/[a-f][^/]*")
    stoker_join(llama middle_models "models/[g-l][^/]*")
    stoker_join(llama late_models "models/[m-z][^/]*")
    stoker_join(llama memory "llama-(memory.*|kv-cache-(iswa|dsa|dsa-iswa|msa)|moe-cache|batch|context|graph)")
    stoker_join(llama loading "llama(|-adapter|-arch|-chat|-.params|-impl|-io|-mmap|-model.*|-quant)")
    stoker_join(llama-common chat_formats "parsers/.*|chat-.*|peg-parser")
    stoker_join(llama-common jinja "jinja/.*")
    stoker_join(llama-common options "arg|common|console|debug|download|file-lock|fit|hf-cache|imatrix-loader|preset")
    stoker_join(llama-common drafting "ngram-.*|speculative|reasoning-budget|trie|log|subproc")
    stoker_join(mtmd models "models/.*")
    stoker_join(server-context requests "server-(chat|common|context|queue|schema|slot-sched|stream|task)")
    stoker_join(server-context extras "server-(decision|mcp|realtime|tools)")
    stoker_join(llama-server-impl routes "server.*")
endfunction()

cmake_language(DEFER CALL stoker_quick_build)
