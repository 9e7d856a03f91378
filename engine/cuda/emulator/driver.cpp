// The CUDA driver's interface for a pretend card of 8 GiB, 12 multiprocessors and 64 GB/s. Kernels run one at a time,
// block by block. Allocations and shared memory end at a page that faults.
//
// To stand for another machine, set EMULATED_DRIVER (such as 12020), EMULATED_CAPABILITY (such as 120),
// EMULATED_FREE_MIB, EMULATED_INTEGRATED (1), or EMULATED_PINNED_KIB, beyond which no more memory can be registered.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <string>

#include "threads.h"

extern "C" void switch_stack(void** save, void* next);
asm("switch_stack: push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi); mov %rsi, %rsp;"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");

namespace {

constexpr size_t PAGE = 4096;
constexpr size_t STACK = 64 << 10;
constexpr size_t MEMORY = 8ull << 30;
constexpr size_t SHARED = 227 << 10;
constexpr int ILLEGAL_STATE = 401;
constexpr int CAPTURE_UNSUPPORTED = 900;
constexpr int CAPTURE_INVALIDATED = 901;

struct Function {
    void (*entry)(Block*, const void*);
    size_t argument_bytes;
};

struct Config {
    Dimensions grid;
    Dimensions size;
    unsigned shared_bytes;
};

struct Launch {
    Function function;
    Config config;
    std::string arguments;
};

struct Fiber : Thread {
    enum { READY, POLLING, AT_WARP, AT_BLOCK, DONE } state;
    void* stack;
};

std::recursive_mutex card;
std::map<void*, std::pair<void*, size_t>> mappings;
std::map<void*, size_t> registered;
using Graph = std::vector<std::function<void()>>;
thread_local Graph* recording;
// For each graph that is being recorded, whether its capture has been invalidated.
std::map<Graph*, bool> captures;
// Captures have a lock of their own, so that they do not wait for other threads' kernels.
std::mutex captures_lock;
Block block;
Fiber fibers[1024];
const Launch* current;
void* scheduler;

size_t setting(const char* name, size_t usual) {
    return getenv(name) ? atoll(getenv(name)) : usual;
}

uint8_t* allocate(size_t bytes) {
    std::lock_guard lock(card);
    bytes = (bytes + 15) / 16 * 16;
    const size_t usable = (bytes + PAGE - 1) / PAGE * PAGE;
    auto* start = (uint8_t*)mmap(nullptr, usable + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(start + usable, PAGE, PROT_NONE);
    mappings[start + usable - bytes] = {start, usable + PAGE};
    return start + usable - bytes;
}

int release(void* pointer) {
    std::lock_guard lock(card);
    const auto mapping = mappings.extract(pointer);
    return mapping ? munmap(mapping.mapped().first, mapping.mapped().second) : 1;
}

// For the calls that a thread may not make during a capture of its own.
int invalidate_own_capture() {
    std::lock_guard lock(captures_lock);
    captures[recording] = true;
    return CAPTURE_UNSUPPORTED;
}

int add_node(std::function<void()> node) {
    std::lock_guard lock(captures_lock);
    recording->push_back(node);
    return captures[recording] ? CAPTURE_INVALIDATED : 0;
}

template <auto STATE>
void suspend() {
    Fiber* fiber = (Fiber*)block.thread;
    fiber->state = STATE;
    switch_stack(&fiber->stack, scheduler);
}

void start() {
    current->function.entry(&block, current->arguments.data());
    suspend<Fiber::DONE>();
}

// Each warp runs as far as it can before the next starts, which shows up a missing barrier.
void run_block() {
    static uint8_t* stacks = allocate(1024 * STACK);
    const unsigned threads = block.size.x;
    for (unsigned i = 0; i < threads; i++) {
        void** top = (void**)(stacks + (i + 1) * STACK - i % 64 * 64) - 8;
        top[6] = (void*)start;
        Fiber& fiber = fibers[i];
        fiber.index = {i, 0, 0};
        fiber.committed = fiber.exchanges = 0;
        fiber.state = Fiber::READY;
        fiber.stack = top;
        fiber.copies.clear();
    }
    auto count = [](Fiber* from, Fiber* to, int state) {
        return std::count_if(from, to, [=](const Fiber& fiber) { return fiber.state == state; });
    };
    for (Fiber* end = fibers + threads; count(fibers, end, Fiber::DONE) < threads;) {
        for (Fiber* warp = fibers; warp < end; warp += 32) {
            for (bool together = false;; together = true) {
                for (Fiber* lane = warp; lane < warp + 32; lane++) {
                    if (together || lane->state <= Fiber::POLLING) {
                        block.thread = lane;
                        switch_stack(&scheduler, lane->stack);
                    }
                }
                if (count(warp, warp + 32, Fiber::AT_WARP) < 32) {
                    break;
                }
            }
        }
        if (count(fibers, end, Fiber::POLLING) > 0) {
            continue;
        }
        if (count(fibers, end, Fiber::AT_WARP) > 0) {
            fprintf(stderr, "only part of a warp reached a warp-wide operation\n");
            abort();
        }
        for (Fiber* fiber = fibers; fiber < end; fiber++) {
            if (fiber->state == Fiber::AT_BLOCK) {
                fiber->state = Fiber::READY;
            }
        }
    }
}

void run(const Launch& launch) {
    std::lock_guard lock(card);
    static uint8_t* shared_end = allocate(SHARED) + SHARED;
    current = &launch;
    block.size = launch.config.size;
    block.grid = launch.config.grid;
    block.shared = shared_end - (launch.config.shared_bytes + 15) / 16 * 16;
    block.sync_block = suspend<Fiber::AT_BLOCK>;
    block.sync_warp = suspend<Fiber::AT_WARP>;
    block.poll = suspend<Fiber::POLLING>;
    for (unsigned i = 0; i < block.grid.x * block.grid.y; i++) {
        block.index = {i % block.grid.x, i / block.grid.x, 0};
        memset(block.shared, 0xff, launch.config.shared_bytes);
        run_block();
    }
}

}  // namespace

#define NOTHING(name) \
    int name() {      \
        return 0;     \
    }

extern "C" {
NOTHING(cuInit);
NOTHING(cuDeviceGet);
NOTHING(cuDevicePrimaryCtxRetain);
NOTHING(cuCtxSetCurrent);
NOTHING(cuCtxSetLimit);
NOTHING(cuEventCreate);
NOTHING(cuEventDestroy_v2);
NOTHING(cuEventRecord);
NOTHING(cuEventSynchronize);
NOTHING(cuStreamCreateWithPriority);
NOTHING(cuStreamDestroy_v2);
NOTHING(cuStreamSynchronize);
NOTHING(cuStreamWaitEvent);
NOTHING(cuFuncGetAttribute);
NOTHING(cuFuncSetAttribute);
NOTHING(cuGraphDestroy);
NOTHING(cuGraphUpload);

// This invalidates every thread's capture, whatever its mode.
int cuCtxSynchronize() {
    std::lock_guard lock(captures_lock);
    for (auto& [_, invalidated] : captures) {
        invalidated = true;
    }
    return captures.empty() ? 0 : CAPTURE_UNSUPPORTED;
}

int cuDriverGetVersion(int* version) {
    *version = setting("EMULATED_DRIVER", 13000);
    return 0;
}
int cuDeviceGetName(char* name) {
    strcpy(name, "the emulator");
    return 0;
}
int cuMemGetInfo_v2(size_t* free, size_t* total) {
    *free = setting("EMULATED_FREE_MIB", MEMORY >> 20) << 20;
    *total = std::max(*free, MEMORY);
    return 0;
}

int cuDeviceGetAttribute(int* value, int attribute) {
    enum { MULTIPROCESSORS = 16, INTEGRATED = 18, L2_BYTES = 38, MAJOR = 75, MINOR = 76, SHARED_BYTES = 97 };
    enum { MEMORY_KILOHERTZ = 36, MEMORY_BUS_BITS = 37 };
    const int capability = setting("EMULATED_CAPABILITY", 90);
    std::map<int, int> values = {
        {MULTIPROCESSORS, 12},    {INTEGRATED, setting("EMULATED_INTEGRATED", 0)},      {MAJOR, capability / 10},
        {MINOR, capability % 10}, {SHARED_BYTES, capability == 90 ? SHARED : 99 << 10}, {L2_BYTES, 4 << 20},
    };
    values[MEMORY_KILOHERTZ] = 1'000'000;
    values[MEMORY_BUS_BITS] = 256;
    *value = values[attribute];
    return 0;
}

int cuMemAlloc_v2(void** pointer, size_t bytes) {
    if (recording) {
        return invalidate_own_capture();
    }
    *pointer = allocate(bytes);
    return 0;
}
int cuMemHostAlloc(void** pointer, size_t bytes) {
    return cuMemAlloc_v2(pointer, bytes);
}
int cuMemHostRegister_v2(void* pointer, size_t bytes) {
    constexpr int OUT_OF_MEMORY = 2;
    if (recording) {
        return invalidate_own_capture();
    }
    std::lock_guard lock(card);
    size_t total = bytes;
    for (const auto& [_, more] : registered) {
        total += more;
    }
    if (total >> 10 >= setting("EMULATED_PINNED_KIB", SIZE_MAX)) {
        return OUT_OF_MEMORY;
    }
    registered[pointer] = bytes;
    return 0;
}
int cuMemHostUnregister(void* pointer) {
    if (recording) {
        return invalidate_own_capture();
    }
    std::lock_guard lock(card);
    return !registered.erase(pointer);
}
int cuMemHostGetDevicePointer_v2(void** address, void* pointer) {
    *address = pointer;
    return 0;
}
int cuMemFree_v2(void* pointer) {
    return recording ? invalidate_own_capture() : release(pointer);
}
int cuMemFreeHost(void* pointer) {
    return cuMemFree_v2(pointer);
}
int cuMemsetD8Async(void* to, uint8_t value, size_t bytes) {
    memset(to, value, bytes);
    return 0;
}
int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes) {
    memmove(to, from, bytes);
    return 0;
}
int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes) {
    memmove(to, from, bytes);
    return 0;
}
int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes) {
    memmove(to, from, bytes);
    return 0;
}

int cuModuleLoadData(void** module, const size_t* image) {
    char path[] = "/tmp/kernel-XXXXXX";
    const int file = mkstemp(path);
    write(file, image + 1, *image);
    close(file);
    *module = dlopen(path, RTLD_NOW);
    unlink(path);
    return !*module;
}

int cuModuleUnload() {
    return recording ? invalidate_own_capture() : 0;
}

int cuModuleGetFunction(Function** function, void* module, const char* name) {
    *function =
        new Function{(void (*)(Block*, const void*))dlsym(module, name), *(size_t*)dlsym(module, "argument_bytes")};
    return 0;
}

int cuLaunchKernelEx(const Config* config, const Function* function, const char** parameters) {
    if (config->grid.x * config->grid.y == 0 || config->size.x % 32 || config->size.x > 1024 ||
        config->shared_bytes > SHARED) {
        return 1;
    }
    const Launch launch = {*function, *config, {parameters[0], function->argument_bytes}};
    if (recording) {
        return add_node([launch] { run(launch); });
    }
    run(launch);
    return 0;
}

int cuLaunchHostFunc(void*, void (*function)(void*), void* data) {
    return add_node([=] { function(data); });
}

int cuStreamBeginCapture_v2() {
    if (recording) {
        return ILLEGAL_STATE;
    }
    std::lock_guard lock(captures_lock);
    recording = new Graph;
    captures[recording] = false;
    return 0;
}
int cuStreamEndCapture(void*, void** graph) {
    std::lock_guard lock(captures_lock);
    const bool invalidated = captures.extract(recording).mapped();
    *graph = invalidated ? nullptr : recording;
    recording = nullptr;
    return invalidated ? CAPTURE_INVALIDATED : 0;
}
int cuGraphInstantiateWithFlags(void** executable, void* graph) {
    *executable = graph;
    return 0;
}
int cuGraphExecDestroy(Graph* graph) {
    delete graph;
    return 0;
}

int cuGraphLaunch(const Graph* graph) {
    for (const auto& node : *graph) {
        node();
    }
    return 0;
}
}
