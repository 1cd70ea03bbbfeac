// Stoker's guesses for --spec-type ngram-simple; patch.py says where they are used.
//
// Upstream guesses 48 tokens from the latest match of 12. An edit then loses 12 steps after each change, and a shorter
// match often finds the wrong place. Here the longest match wins, and the longer it is, the more is guessed.

// The text so far is `earlier`, and then `last`.
static llama_tokens stoker_look_up(const common_ngram_simple_config & config, const llama_tokens & earlier, llama_token last) {
    const size_t n_enough = 2 * std::max(config.size_ngram, config.size_mgram);
    size_t n_best = 0, end_of_best = 0;
    for (size_t end = earlier.size(); end > 0 && n_best < n_enough; end--) {
        if (earlier[end - 1] != last) {
            continue;
        }
        size_t n = 1;
        while (n < std::min(end, n_enough) && earlier[end - 1 - n] == earlier[earlier.size() - n]) {
            n++;
        }
        if (n > n_best) {
            n_best      = n;
            end_of_best = end;
        }
    }
    if (n_best < config.size_ngram) {
        return {};
    }
    // On a CPU a wrong guess costs about a seventh of a step.
    const size_t n_guess = std::min({ 1 + 2 * n_best / 3, (size_t) config.size_mgram, earlier.size() - end_of_best });
    return { earlier.begin() + end_of_best, earlier.begin() + end_of_best + n_guess };
}
