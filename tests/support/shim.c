/* An MPI profiling shim that plants one fault beneath the real library. shim.py describes the PLANT_* variables. */
#include <mpi.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

typedef struct {
    const char *op;
    const void *send;
    void *recv;
    MPI_Count count; /* of one piece */
    int pieces_in, pieces_out;
    MPI_Datatype type;
    MPI_Op reduction;
    /* Set by before(). */
    long in, out;
    int item, armed, mine;
    char *copy, *old;
    double started;
} Call;

static long last_bytes;
static const char *last_op = "";

static long number(const char *name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }
static int is(const char *fault) { return !strcmp(getenv("PLANT_FAULT"), fault); }
static int rank_in(MPI_Comm comm) { int rank; PMPI_Comm_rank(comm, &rank); return rank; }
static int size_of(MPI_Comm comm) { int size; PMPI_Comm_size(comm, &size); return size; }

static int is_armed(Call *c) {
    static long calls;
    long bytes = c->count * c->item, modulus = number("PLANT_UNLESS_MULTIPLE", 0);
    char name[MPI_MAX_OBJECT_NAME];
    int length;
    PMPI_Type_get_name(c->type, name, &length);
    if (!getenv("PLANT_FAULT") || (getenv("PLANT_OP") && strcmp(getenv("PLANT_OP"), c->op))) return 0;
    if (getenv("PLANT_TYPE") && strcmp(getenv("PLANT_TYPE"), name)) return 0;
    if (bytes <= number("PLANT_ABOVE", 0) || bytes > number("PLANT_UP_TO", bytes)) return 0;
    if (modulus && c->count % modulus == 0) return 0;
    calls++;
    return calls > number("PLANT_AFTER", 0) && calls % number("PLANT_EVERY", 1) == 0;
}

static void rotate(char *data, long length, long by) {
    char *copy = malloc(length + 1);
    for (long i = 0; i < length; i++) copy[i] = data[(i + by) % length];
    memcpy(data, copy, length);
    free(copy);
}

static void cut_mantissa(char *data, long length) {
    for (long i = 0; i < length / 4; i++) ((uint32_t *)data)[i] &= ~0u << number("PLANT_BITS", 13);
}

static double now(void) { struct timespec t; clock_gettime(CLOCK_MONOTONIC, &t); return t.tv_sec + t.tv_nsec * 1e-9; }

/* A burst is told by its outputs, which follow each other in memory. A clock would make the test depend on the load. */
static int follows_at_once(Call *c) {
    static char *last;
    int follows = last && (char *)c->recv > last;
    last = c->recv;
    return follows;
}

/* Faults of value, as a transport has that reserves a word, flushes or quiets floats, or skips runs of zeros. */
static void spoil_values(Call *c, char *out, long n) {
    static const char zeros[4096];
    int flag = is("flag"), flush = is("flush"), quiet = is("quiet"), nan_to_zero = is("nan-to-zero");
    uint32_t word, reserved = number("PLANT_WORD", 0x80000000);
    for (long at = 0; flag + flush + quiet + nan_to_zero && at + 4 <= n; at += 4) {
        memcpy(&word, out + at, 4);
        if (flag && word == reserved) word = 0;
        if (flush && !(word & 0x7F800000)) word &= 0x80000000;
        if (quiet && (word & 0x7FFFFFFF) > 0x7F800000) word |= 0x00400000;
        if (nan_to_zero && (word & 0x7FFFFFFF) > 0x7F800000) word = 0;
        memcpy(out + at, &word, 4);
    }
    for (long at = 0, sparse = is("sparse"); sparse && at + 4096 <= n; at += 4096)
        if (!memcmp(out + at, zeros, 4096)) memcpy(out + at, c->old + at, 4096);
}

static void before(Call *c) {
    PMPI_Type_size(c->type, &c->item);
    c->in = c->count * c->item * c->pieces_in;
    c->out = c->count * c->item * c->pieces_out;
    c->armed = is_armed(c);
    c->started = now();
    if (number("PLANT_AFTER_BYTES", 0)) c->armed &= last_bytes > number("PLANT_AFTER_BYTES", 0);
    if (getenv("PLANT_AFTER_OP")) c->armed &= !strcmp(last_op, getenv("PLANT_AFTER_OP"));
    if (number("PLANT_IN_BURST", 0)) c->armed &= follows_at_once(c) && c->count * c->item == last_bytes;
    last_bytes = c->count * c->item, last_op = c->op;
    c->mine = c->armed && number("PLANT_RANK", rank_in(MPI_COMM_WORLD)) == rank_in(MPI_COMM_WORLD);
    if (c->armed && is("wrong-op") && c->reduction == MPI_SUM && c->type != MPI_C_FLOAT_COMPLEX &&
        c->type != MPI_C_DOUBLE_COMPLEX)
        c->reduction = MPI_MAX;
    if (!c->mine) return;
    while (is("hang")) sleep(1);
    if (is("crash")) raise(number("PLANT_SIGNAL", SIGSEGV));
    if (is("exit")) _exit(0);
    c->old = malloc(c->out + 1);
    if (c->out) memcpy(c->old, c->recv, c->out);
    if (!c->in || c->send == MPI_IN_PLACE || !(is("drop") || is("twice") || !strncmp(getenv("PLANT_FAULT"), "sent-", 5)))
        return;
    c->copy = memcpy(malloc(c->in), c->send, c->in);
    if (is("drop")) memset(c->copy, 0, c->in);
    if (is("twice") && c->reduction == MPI_SUM) PMPI_Reduce_local_c(c->send, c->copy, c->in / c->item, c->type, MPI_SUM);
    if (is("sent-shift")) rotate(c->copy, c->in, number("PLANT_BYTES", c->item));
    if (is("sent-mantissa") && c->type == MPI_FLOAT) cut_mantissa(c->copy, c->in);
    if (is("sent-bit")) c->copy[c->in / c->item / 2 * c->item] ^= 1 << number("PLANT_BIT", 0);
    if (is("sent-stale")) {
        static char *last;
        static long last_length;
        if (last) memcpy(c->copy, last, last_length < c->in ? last_length : c->in);
        last = memcpy(realloc(last, c->in), c->send, last_length = c->in);
    }
    c->send = c->copy;
}

static void spoil(Call *c, char *out, long n) {
    long some = number("PLANT_BYTES", c->item) < n ? number("PLANT_BYTES", c->item) : n;
    long frame = n / c->item / 4 * c->item < 4096 ? n / c->item / 4 * c->item : 4096, bit = number("PLANT_BIT", 0);
    if (is("shift")) rotate(out, n, some);
    if (is("tail")) memcpy(out + n - some, c->old + n - some, some);
    if (is("zero")) memset(out + n - some, 0, some);
    if (is("frames")) rotate(out + frame, 2 * frame, frame);
    if (is("bit") && bit < 8 * c->item) out[n / c->item / 2 * c->item + bit / 8] ^= 1 << bit % 8;
    if (is("mantissa") && c->type == MPI_FLOAT) cut_mantissa(out, n);
    if (is("overrun")) memset(out + n, 7, number("PLANT_BYTES", c->item));
    if (is("garbage")) for (long i = n - some; i < n; i++) out[i] = rand() >> 8;
    for (long i = 0; is("burst") && i < number("PLANT_BITS", 11) && n > 16; i++) out[n / 2 + (5 + i) / 8] ^= 1 << (5 + i) % 8;
    spoil_values(c, out, n);
    if (is("stale")) {
        static char *last;
        static long last_length;
        memcpy(c->old, out, n);
        if (last) memcpy(out, last, last_length < n ? last_length : n);
        last = memcpy(realloc(last, n), c->old, last_length = n);
    }
}

static int after(Call *c, int status) {
    if (!c->mine) return status;
    if (c->out && now() - c->started >= number("PLANT_WAITED_MS", 0) * 1e-3) spoil(c, c->recv, c->out);
    if (is("input") && c->in && c->send != MPI_IN_PLACE) ((char *)c->send)[c->in - 1] ^= 0x55;
    free(c->copy);
    free(c->old);
    return is("error") ? MPI_ERR_OTHER : status;
}

#define PLANT(op, send, recv, count, in, out, type, reduction, real) \
    Call c = {op, send, recv, count, in, out, type, reduction}; \
    before(&c); \
    return after(&c, real)
#define ALL size_of(comm)
#define AT_ROOT (rank_in(comm) == root)
#define MOVE const void *s, MPI_Count sn, MPI_Datatype st, void *r, MPI_Count rn, MPI_Datatype rt
#define REDUCE const void *s, void *r, MPI_Count n, MPI_Datatype t, MPI_Op o

int MPI_Allreduce_c(REDUCE, MPI_Comm comm) {
    PLANT("all_reduce", s, r, n, 1, 1, t, o, PMPI_Allreduce_c(c.send, r, n, t, c.reduction, comm));
}
int MPI_Reduce_scatter_block_c(REDUCE, MPI_Comm comm) {
    PLANT("reduce_scatter", s, r, n, ALL, 1, t, o, PMPI_Reduce_scatter_block_c(c.send, r, n, t, c.reduction, comm));
}
int MPI_Reduce_c(REDUCE, int root, MPI_Comm comm) {
    PLANT("reduce", s, r, n, 1, AT_ROOT, t, o, PMPI_Reduce_c(c.send, r, n, t, c.reduction, root, comm));
}
int MPI_Allgather_c(MOVE, MPI_Comm comm) {
    PLANT("all_gather", s, r, rn, 1, ALL, rt, MPI_OP_NULL, PMPI_Allgather_c(c.send, sn, st, r, rn, rt, comm));
}
int MPI_Alltoall_c(MOVE, MPI_Comm comm) {
    PLANT("all_to_all", s, r, rn, ALL, ALL, rt, MPI_OP_NULL, PMPI_Alltoall_c(c.send, sn, st, r, rn, rt, comm));
}
int MPI_Gather_c(MOVE, int root, MPI_Comm comm) {
    PLANT("gather", s, r, sn, 1, AT_ROOT * ALL, st, MPI_OP_NULL, PMPI_Gather_c(c.send, sn, st, r, rn, rt, root, comm));
}
int MPI_Scatter_c(MOVE, int root, MPI_Comm comm) {
    PLANT("scatter", s, r, rn, AT_ROOT * ALL, 1, rt, MPI_OP_NULL, PMPI_Scatter_c(c.send, sn, st, r, rn, rt, root, comm));
}
int MPI_Bcast_c(void *b, MPI_Count n, MPI_Datatype t, int root, MPI_Comm comm) {
    PLANT("broadcast", b, b, n, AT_ROOT, !AT_ROOT, t, MPI_OP_NULL, PMPI_Bcast_c((void *)c.send, n, t, root, comm));
}
int MPI_Sendrecv_c(const void *s, MPI_Count sn, MPI_Datatype st, int to, int stag, void *r, MPI_Count rn,
                   MPI_Datatype rt, int from, int rtag, MPI_Comm comm, MPI_Status *status) {
    PLANT("send_recv", s, r, rn, 1, 1, rt, MPI_OP_NULL,
          PMPI_Sendrecv_c(c.send, sn, st, to, stag, r, rn, rt, from, rtag, comm, status));
}
/* Only if it is named, as the op "receive": it is the end of a link's one message, and of send_recv's other forms. */
int MPI_Recv_c(void *r, MPI_Count n, MPI_Datatype t, int from, int tag, MPI_Comm comm, MPI_Status *status) {
    if (!getenv("PLANT_OP") || strcmp(getenv("PLANT_OP"), "receive")) return PMPI_Recv_c(r, n, t, from, tag, comm, status);
    PLANT("receive", r, r, n, 0, 1, t, MPI_OP_NULL, PMPI_Recv_c(r, n, t, from, tag, comm, status));
}
