// NVRTC's interface over g++. A "cubin" is its own length and then a shared library.
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>

struct Program {
    std::filesystem::path folder;

    std::string read(const char* name) const {
        return (std::stringstream() << std::ifstream(folder / name).rdbuf()).str();
    }
};

extern "C" {
int nvrtcVersion(int* major, int* minor) {
    // Tests build further copies that claim to be older.
#ifndef VERSION
#define VERSION 130
#endif
    *major = VERSION / 10;
    *minor = VERSION % 10;
    return 0;
}

int nvrtcCreateProgram(Program** program, const char* source, const char*, int count, const char** headers,
                       const char** names) {
    std::string pattern = std::filesystem::temp_directory_path() / "kernel-XXXXXX";
    const auto folder = (*program = new Program{mkdtemp(pattern.data())})->folder;
    std::filesystem::create_directory(folder / "formats");
    std::ofstream(folder / "kernel.cpp") << source;
    for (int i = 0; i < count; i++) {
        std::ofstream(folder / names[i]) << (strstr(headers[i], "asm volatile") ? "" : headers[i]);
    }
    return 0;
}

int nvrtcCompileProgram(Program* program, int count, const char** options) {
    std::string command =
        "cd " + program->folder.string() + " && " COMPILE " -fno-gnu-unique -I. kernel.cpp -o out 2>log";
    for (int i = 0; i < count; i++) {
        command += options[i][1] == 'D' ? std::string(" ") + options[i] : "";
    }
    return system(command.c_str());
}

int nvrtcGetCUBINSize(Program* program, size_t* size) {
    *size = 8 + program->read("out").size();
    return 0;
}

int nvrtcGetCUBIN(Program* program, char* out) {
    const std::string library = program->read("out");
    *(size_t*)out = library.copy(out + 8, library.size());
    return 0;
}

int nvrtcGetProgramLogSize(Program* program, size_t* size) {
    *size = program->read("log").size();
    return 0;
}
int nvrtcGetProgramLog(Program* program, char* out) {
    program->read("log").copy(out, -1);
    return 0;
}
int nvrtcDestroyProgram(Program** program) {
    std::filesystem::remove_all((*program)->folder);
    delete *program;
    return 0;
}
}
