// What Stoker adds to ggml's CPU backend; patch.py says where.
//
// ggml's threads meet at a barrier hundreds of times for each token. If one must share its core, all wait for its next
// time slice each time, and a few percent of the speed is left. So a graph gets no more threads than there are free cores.

#define STOKER_WINDOW_US         200000  // of computing, over which lost time is added up
#define STOKER_PROBE_US           12000  // several of the scheduler's time slices
#define STOKER_SHORTEST_PAUSE_US 100000  // between probes; it doubles while they find the same
#define STOKER_LONGEST_PAUSE_US 1600000
#define STOKER_REST_US           500000  // without work, after which nothing is known of the cores
#define STOKER_LARGE_GRAPH          100  // nodes; on a shared core, such a graph may take seconds

static enum ggml_status stoker_compute(struct ggml_cgraph * cgraph, struct ggml_cplan * cplan);
static thread_ret_t stoker_compute_thread(void * data);

static struct ggml_cgraph stoker_probe;  // a graph of no nodes, for which every thread spins
static _Atomic int64_t    stoker_probe_start_us;
static _Atomic int64_t    stoker_lost_us;  // that threads spent off their cores, in this window
static _Atomic int        stoker_n_free;   // threads that had a core to themselves, in this probe

static int64_t stoker_running_us(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return (int64_t) time.tv_sec * 1000000 + time.tv_nsec / 1000;
}

static thread_ret_t ggml_graph_compute_thread(void * data) {
    const struct ggml_compute_state * state = data;
    const int64_t start_us = ggml_time_us(), running_us = stoker_running_us();
    if (state->threadpool->cgraph == &stoker_probe) {
        while (ggml_time_us() < start_us + STOKER_PROBE_US) {
            ggml_thread_cpu_relax();
        }
        stoker_n_free += 3 * (stoker_running_us() - running_us) > 2 * (ggml_time_us() - stoker_probe_start_us);
        return stoker_compute_thread(data);
    }
    stoker_compute_thread(data);
    stoker_lost_us += ggml_time_us() - start_us - (stoker_running_us() - running_us);
    return 0;
}

static int stoker_count_free_cores(struct ggml_cplan plan) {
    stoker_n_free         = 0;
    stoker_probe_start_us = ggml_time_us();
    stoker_compute(&stoker_probe, &plan);
    return MAX(1, stoker_n_free);
}

// Time is also lost in waiting for the disk, so lost time only calls for a probe, and the probe decides.
enum ggml_status ggml_graph_compute(struct ggml_cgraph * cgraph, struct ggml_cplan * cplan) {
    static _Thread_local int     limit;  // 0 while every thread has a core
    static _Thread_local bool    is_losing;
    static _Thread_local int64_t window_us, pause_us, next_probe_us, last_end_us;

    const bool is_unknown = cgraph->n_nodes >= STOKER_LARGE_GRAPH && ggml_time_us() > last_end_us + STOKER_REST_US;
    const bool is_due     = (limit || is_losing) && ggml_time_us() >= next_probe_us;
    if (cplan->n_threads > 1 && (is_unknown || is_due)) {
        const int n_free    = stoker_count_free_cores(*cplan);
        const int new_limit = n_free < cplan->n_threads ? n_free : 0;
        if (new_limit != limit) {
            GGML_LOG_INFO("%s: %d of %d threads have a free core\n", __func__, n_free, cplan->n_threads);
        }
        pause_us      = MAX(STOKER_SHORTEST_PAUSE_US, new_limit == limit ? MIN(2 * pause_us, STOKER_LONGEST_PAUSE_US) : 0);
        next_probe_us = ggml_time_us() + pause_us;
        limit         = new_limit;
        is_losing     = false;
    }
    struct ggml_cplan plan = *cplan;
    plan.n_threads = limit ? MIN(limit, plan.n_threads) : plan.n_threads;

    const int64_t          start_us = ggml_time_us();
    const enum ggml_status status   = stoker_compute(cgraph, &plan);
    last_end_us = ggml_time_us();
    window_us += last_end_us - start_us;
    if (window_us >= STOKER_WINDOW_US) {
        is_losing = 3 * atomic_exchange(&stoker_lost_us, 0) > window_us;
        window_us = 0;
    }
    return status;
}
