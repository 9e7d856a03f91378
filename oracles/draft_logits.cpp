// Writes llama.cpp's logits for the chains of draft_fixtures.py: raw little-endian f32, positions x depths x
// vocabulary.

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "llama-cpp.h"

namespace {

constexpr const char* USAGE = "usage: llama-draft-logits TRUNK SIDECAR 'TOKEN ...' 'POSITION ...' OUT";
constexpr int DEPTHS = 3;
constexpr int CONTEXT = 512;
// A position has one number for each section of the rotary embedding.
constexpr int SECTIONS = 4;

// The block's input at one position. The trunk's rows have no state.
struct Row {
    llama_token token;
    std::vector<float> state;
};

std::vector<int> numbers(const char* text) {
    std::istringstream words(text);
    std::vector<int> list;
    for (int number; words >> number;) {
        list.push_back(number);
    }
    if (!words.eof() || list.empty()) {
        throw std::runtime_error(USAGE);
    }
    return list;
}

llama_model_ptr load(const std::string& path) {
    llama_model_params params = llama_model_default_params();
    params.lazy_mode = LLAMA_LAZY_MODE_OFF;
    params.load_mtp = true;
    llama_model_ptr model(llama_model_load_from_file(path.c_str(), params));
    if (!model) {
        throw std::runtime_error("llama.cpp cannot load " + path);
    }
    return model;
}

// The block's context is given the trunk's.
llama_context_ptr open_context(llama_model* model, llama_context* trunk) {
    llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = params.n_ubatch = CONTEXT;
    params.n_threads = params.n_threads_batch = 1;
    // The CPU's flash attention sums in f16, which makes it the poorer reference.
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    if (trunk) {
        params.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
    }
    params.ctx_other = trunk;
    llama_context_ptr context(llama_init_from_model(model, params));
    if (!context) {
        throw std::runtime_error("llama.cpp cannot make a context");
    }
    llama_set_embeddings_nextn(context.get(), true, /*masked=*/trunk != nullptr);
    return context;
}

void decode(llama_context* context, const std::vector<Row>& rows, llama_pos first) {
    std::unique_ptr<llama_batch_ext, decltype(&llama_batch_ext_free)> batch(llama_batch_ext_init(context),
                                                                            llama_batch_ext_free);
    for (const Row& row : rows) {
        int32_t index = llama_batch_ext_add_token(batch.get(), 0, row.token);
        if (index < 0) {
            throw std::runtime_error("llama.cpp refuses token " + std::to_string(row.token));
        }
        llama_pos position[SECTIONS];
        std::fill_n(position, SECTIONS, first + index);
        llama_batch_ext_set_pos(batch.get(), index, position);
        llama_batch_ext_set_output_logits(batch.get(), index, true);
        llama_embd state = {row.state.data(), 1, row.state.size()};
        if (!row.state.empty() && !llama_batch_ext_set_embd_state(batch.get(), index, state)) {
            throw std::runtime_error("llama.cpp refuses the trunk's state");
        }
    }
    if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch.get()) != 0) {
        throw std::runtime_error("llama.cpp failed at position " + std::to_string(first));
    }
}

std::vector<float> state_of(llama_context* context, int32_t index) {
    const float* state = llama_get_embeddings_nextn_ith(context, index);
    if (!state) {
        throw std::runtime_error("llama.cpp gave no state");
    }
    return {state, state + llama_model_n_embd_out(llama_get_model(context))};
}

// Row r pairs token r with the trunk's state at r - 1, and row 0 has a state of zero.
std::vector<Row> true_rows(llama_context* trunk, const std::vector<int>& tokens) {
    std::vector<Row> rows;
    for (int token : tokens) {
        rows.push_back({token, {}});
    }
    decode(trunk, rows, 0);
    rows[0].state.resize(llama_model_n_embd_out(llama_get_model(trunk)));
    for (size_t r = 1; r < rows.size(); r++) {
        rows[r].state = state_of(trunk, r - 1);
    }
    return rows;
}

void write_chain(llama_context* block, const std::vector<Row>& rows, int position, std::ofstream& out) {
    size_t vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(block)));
    Row row = rows.at(position + 1);
    llama_memory_clear(llama_get_memory(block), true);
    decode(block, {rows.begin(), rows.begin() + position + 1}, 0);
    for (int depth = 1; depth <= DEPTHS; depth++) {
        decode(block, {row}, position + depth);
        const float* logits = llama_get_logits_ith(block, 0);
        out.write(reinterpret_cast<const char*>(logits), vocabulary * sizeof(float));
        row.token = std::max_element(logits, logits + vocabulary) - logits;
        row.state = state_of(block, 0);
    }
}

void log_problems(ggml_log_level level, const char* text, void*) {
    if (level == GGML_LOG_LEVEL_ERROR) {
        std::fputs(text, stderr);
    }
}

}  // namespace

int main(int argc, char** argv) {
    try {
        if (argc != 6) {
            throw std::runtime_error(USAGE);
        }
        llama_log_set(log_problems, nullptr);
        llama_backend_init();
        llama_model_ptr trunk_model = load(argv[1]);
        llama_model_ptr block_model = load(argv[2]);
        llama_context_ptr trunk = open_context(trunk_model.get(), nullptr);
        llama_context_ptr block = open_context(block_model.get(), trunk.get());
        std::vector<Row> rows = true_rows(trunk.get(), numbers(argv[3]));
        std::ofstream out(argv[5], std::ios::binary);
        for (int position : numbers(argv[4])) {
            write_chain(block.get(), rows, position, out);
        }
        out.close();
        if (!out) {
            throw std::runtime_error(std::string("cannot write ") + argv[5]);
        }
    } catch (const std::exception& error) {
        std::fprintf(stderr, "error: %s\n", error.what());
        return 1;
    }
}
