// Stands in for NVML in scenarios.rs: a card of 80 GiB, of which 6 are in use.
typedef struct {
    unsigned version;
    unsigned long long total, reserved, free, used;
} Memory;

int nvmlInit_v2(void) {
    return 0;
}

int nvmlShutdown(void) {
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** device) {
    *device = 0;
    return index;
}

int nvmlDeviceGetMemoryInfo_v2(void* device, Memory* memory) {
    *memory = (Memory){.total = 81ull << 30, .reserved = 1ull << 30, .free = 74ull << 30, .used = 6ull << 30};
    return 0;
}
