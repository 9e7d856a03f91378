// Writes llama.cpp's logits with the flags and the format of `pronghorn logits`:
// lists of whitespace-separated ids in, with `;` between them; raw little-endian f32, positions x vocabulary, out.

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "llama-cpp.h"

namespace {

constexpr const char* USAGE =
    "usage: llama-logits -m FILE --tokens FILE --out FILE [--chunk N] [--last N] [-t N] [-ctk TYPE] [-ctv TYPE]";

struct Options {
    std::string model, tokens, out;
    size_t chunk = 512;
    size_t last = SIZE_MAX;
    size_t threads = std::max(1u, std::thread::hardware_concurrency());
    ggml_type keys = GGML_TYPE_F16;
    ggml_type values = GGML_TYPE_F16;
};

size_t positive(const std::string& flag, const std::string& value) {
    bool digits = !value.empty() && value.size() < 10 && value.find_first_not_of("0123456789") == std::string::npos;
    if (!digits || std::stoul(value) == 0) {
        throw std::runtime_error(flag + " takes a positive number, not " + value);
    }
    return std::stoul(value);
}

ggml_type cache_type(const std::string& flag, const std::string& value) {
    if (value != "f16" && value != "q8_0" && value != "q4_0") {
        throw std::runtime_error(flag + " takes f16, q8_0 or q4_0, not " + value);
    }
    return value == "f16" ? GGML_TYPE_F16 : value == "q8_0" ? GGML_TYPE_Q8_0 : GGML_TYPE_Q4_0;
}

Options parse(int argc, char** argv) {
    Options options;
    for (int i = 1; i < argc; i += 2) {
        if (i + 1 == argc) {
            throw std::runtime_error(USAGE);
        }
        std::string flag = argv[i], value = argv[i + 1];
        if (flag == "-m") {
            options.model = value;
        } else if (flag == "--tokens") {
            options.tokens = value;
        } else if (flag == "--out") {
            options.out = value;
        } else if (flag == "--chunk") {
            options.chunk = positive(flag, value);
        } else if (flag == "--last") {
            options.last = positive(flag, value);
        } else if (flag == "-t") {
            options.threads = positive(flag, value);
        } else if (flag == "-ctk") {
            options.keys = cache_type(flag, value);
        } else if (flag == "-ctv") {
            options.values = cache_type(flag, value);
        } else {
            throw std::runtime_error("unknown flag " + flag + "\n" + USAGE);
        }
    }
    if (options.model.empty() || options.tokens.empty() || options.out.empty()) {
        throw std::runtime_error(USAGE);
    }
    return options;
}

using Tokens = std::vector<llama_token>;

std::vector<Tokens> read_lists(const std::string& path) {
    std::ifstream file(path);
    if (!file) {
        throw std::runtime_error("cannot read " + path);
    }
    std::vector<Tokens> lists;
    for (std::string text; std::getline(file, text, ';') || lists.empty();) {
        std::istringstream words(text);
        Tokens& tokens = lists.emplace_back();
        for (llama_token id; words >> id;) {
            tokens.push_back(id);
        }
        if (!words.eof() || tokens.empty()) {
            throw std::runtime_error(path + " must hold whitespace-separated token ids");
        }
    }
    return lists;
}

llama_model_ptr load(const std::string& path) {
    llama_model_params params = llama_model_default_params();
    params.n_gpu_layers = -1;
    params.lazy_mode = LLAMA_LAZY_MODE_OFF;
    llama_model_ptr model(llama_model_load_from_file(path.c_str(), params));
    if (!model) {
        throw std::runtime_error("llama.cpp cannot load " + path);
    }
    return model;
}

llama_context_ptr open_context(llama_model* model, size_t positions, size_t chunk, const Options& options) {
    llama_context_params params = llama_context_default_params();
    params.n_ctx = positions + 256;
    params.n_batch = params.n_ubatch = std::max<size_t>(chunk, 64);
    params.n_seq_max = 1;
    params.n_threads = params.n_threads_batch = options.threads;
    params.type_k = options.keys;
    params.type_v = options.values;
    // The CPU's flash attention sums in f16, which makes it the poorer reference. Quantised values need it.
    const bool flash = llama_supports_gpu_offload() || options.values != GGML_TYPE_F16;
    params.flash_attn_type = flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    llama_context_ptr context(llama_init_from_model(model, params));
    if (!context) {
        throw std::runtime_error("llama.cpp cannot make a context of " + std::to_string(positions) + " tokens");
    }
    return context;
}

void write_list(const Options& options, llama_model* model, const Tokens& tokens, std::ofstream& out) {
    size_t vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    size_t chunk = std::min(options.chunk, tokens.size());
    llama_context_ptr context = open_context(model, tokens.size(), chunk, options);
    std::unique_ptr<llama_batch_ext, decltype(&llama_batch_ext_free)> batch(llama_batch_ext_init(context.get()),
                                                                            llama_batch_ext_free);
    size_t first_kept = tokens.size() - std::min(options.last, tokens.size());

    for (size_t start = 0; start < tokens.size(); start += chunk) {
        size_t end = std::min(start + chunk, tokens.size());
        llama_batch_ext_clear(batch.get());
        for (size_t i = start; i < end; i++) {
            int32_t row = llama_batch_ext_add_token(batch.get(), 0, tokens[i]);
            if (row < 0) {
                throw std::runtime_error("llama.cpp refuses token " + std::to_string(tokens[i]));
            }
            llama_pos position[4];
            std::fill_n(position, 4, static_cast<llama_pos>(i));
            llama_batch_ext_set_pos(batch.get(), row, position);
            llama_batch_ext_set_output_logits(batch.get(), row, i >= first_kept || i + 1 == end);
        }
        if (llama_process(context.get(), LLAMA_PROCESS_TYPE_DECODE, batch.get()) != 0) {
            throw std::runtime_error("llama.cpp failed at position " + std::to_string(start));
        }
        for (size_t i = std::max(start, first_kept); i < end; i++) {
            const float* row = llama_get_logits_ith(context.get(), i - start);
            out.write(reinterpret_cast<const char*>(row), vocabulary * sizeof(float));
        }
    }
    std::fprintf(stderr, "%zu positions x %zu logits, on the %s\n", tokens.size() - first_kept, vocabulary,
                 llama_supports_gpu_offload() ? "GPU" : "CPU");
}

void write_logits(const Options& options) {
    std::vector<Tokens> lists = read_lists(options.tokens);
    llama_model_ptr model = load(options.model);
    std::string partial = options.out + ".partial";
    std::ofstream out(partial, std::ios::binary);
    for (const Tokens& tokens : lists) {
        write_list(options, model.get(), tokens, out);
    }
    out.close();
    if (!out || std::rename(partial.c_str(), options.out.c_str()) != 0) {
        throw std::runtime_error("cannot write " + options.out);
    }
}

void log_problems(ggml_log_level level, const char* text, void*) {
    if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) {
        std::fputs(text, stderr);
    }
}

}  // namespace

int main(int argc, char** argv) {
    try {
        Options options = parse(argc, argv);
        llama_log_set(log_problems, nullptr);
        llama_backend_init();
        write_logits(options);
    } catch (const std::exception& error) {
        std::fprintf(stderr, "error: %s\n", error.what());
        return 1;
    }
}
