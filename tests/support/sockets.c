/* Damages one message as gloo or MLX reads it from a socket. A script arms it through `damage_next`. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>
#include <sys/socket.h>

enum { NONE, HIGH_BIT, LOW_BIT, SWAP, ZERO };
static volatile int fault, to_skip;
static volatile long shortest;

/* Strikes the read of at least `bytes` that follows `skip` others. */
void damage_next(int how, long bytes, int skip) { shortest = bytes, to_skip = skip, fault = how; }

/* torch also reads from its store, on other threads than gloo's. */
static int is_a_frameworks(void *caller) {
    Dl_info found;
    char thread[16] = "";
    pthread_getname_np(pthread_self(), thread, sizeof thread);
    return strstr(thread, "gloo") || (dladdr(caller, &found) && strstr(found.dli_fname, "libmlx"));
}

ssize_t recv(int socket, void *buffer, size_t length, int flags) {
    static ssize_t (*real)(int, void *, size_t, int);
    if (!real) real = dlsym(RTLD_NEXT, "recv");
    ssize_t got = real(socket, buffer, length, flags);
    if (!fault || got < shortest || !is_a_frameworks(__builtin_return_address(0)) || to_skip-- > 0) return got;
    /* The first byte of a word that lies well inside what was read. */
    char *word = (char *)(((unsigned long)buffer + got / 2) & ~7ul), kept[8];
    if (fault == HIGH_BIT) word[3] ^= 0x40;
    if (fault == LOW_BIT) word[0] ^= 1;
    if (fault == SWAP) memcpy(kept, word, 8), memcpy(word, word + 8, 8), memcpy(word + 8, kept, 8);
    if (fault == ZERO) memset(word, 0, got / 4 & ~7ul);
    fault = NONE;
    return got;
}
