#include <array>
#include <chrono>
#include <filesystem>
#include <limits>
#include <vector>

#include "hardware/cuda_driver.hpp"
#include "runtime/cache.hpp"
#include "runtime/cuda/cuda.hpp"
#include "support/environment.hpp"
#include "support/error.hpp"

namespace bitlathe::cuda {
namespace {

namespace fs = std::filesystem;

// A driver cannot load what a later major release of CUDA compiled. With no driver, any release will do.
std::vector<std::string> usable_names() {
  int version = std::numeric_limits<int>::max();
  try {
    driver().version(&version);
  } catch (const Error& error) {
    log(error.what());
  }
  std::vector<std::string> names;
  for (const int major : {13, 12}) {
    if (major <= version / 1000) names.push_back(text("libnvrtc.so.{}", major));
  }
  return names;
}

// Finding the file without opening it lets a warm cache skip a library of 100 MB.
fs::path locate() {
  if (const std::optional<std::string> given = environment("BITLATHE_NVRTC")) {
    if (std::error_code ignored; fs::is_regular_file(*given, ignored)) return fs::canonical(*given);
    throw system_error("compiling for CUDA needs NVRTC, but BITLATHE_NVRTC is '{}', which is no file", *given);
  }
  const fs::path packages =
      fs::absolute(binary_holding(reinterpret_cast<const void*>(&compile))).parent_path() / "../..";
  const std::array<fs::path, 3> folders{packages / "nvidia/cu13/lib", packages / "nvidia/cuda_nvrtc/lib",
                                        fs::path(environment("CUDA_HOME").value_or("/usr/local/cuda")) / "lib64"};
  const std::vector<std::string> names = usable_names();
  for (const std::string& name : names) {
    for (const fs::path& folder : folders) {
      if (std::error_code ignored; fs::exists(folder / name, ignored)) return fs::canonical(folder / name);
    }
    try {
      const SharedLibrary library(name);
      void (*any)() = nullptr;
      library.bind(any, "nvrtcVersion");
      return fs::canonical(binary_holding(reinterpret_cast<const void*>(any)));
    } catch (const Error& error) {
      log(error.what());
    }
  }
  throw system_error(
      "compiling for CUDA needs NVRTC, but no {} was found, and a later one would not suit the driver; install "
      "bitlathe[cuda] (CUDA 13) or nvidia-cuda-nvrtc-cu12, or set CUDA_HOME",
      join(names, " or "));
}

const fs::path& library_path() {
  static const fs::path path = locate();
  return path;
}

struct Nvrtc {
  SharedLibrary library{library_path()};
  Function<int*, int*> version{library, "nvrtcVersion"};
  Function<Handle*, const char*, const char*, int, const char**, const char**> create{library, "nvrtcCreateProgram"};
  Function<Handle*> destroy{library, "nvrtcDestroyProgram"};
  Function<Handle, int, const char* const*> compile{library, "nvrtcCompileProgram"};
  Function<Handle, std::size_t*> log_size{library, "nvrtcGetProgramLogSize"};
  Function<Handle, char*> log{library, "nvrtcGetProgramLog"};
  Function<Handle, std::size_t*> cubin_size{library, "nvrtcGetCUBINSize"};
  Function<Handle, char*> cubin{library, "nvrtcGetCUBIN"};
  Function<Handle, std::size_t*> ptx_size{library, "nvrtcGetPTXSize"};
  Function<Handle, char*> ptx{library, "nvrtcGetPTX"};
};

const Nvrtc& nvrtc() {
  static const Nvrtc& opened = *new Nvrtc;
  return opened;
}

std::pair<int, int> release() {
  std::pair<int, int> version;
  nvrtc().version.unchecked(&version.first, &version.second);
  return version;
}

// The report, a zero byte, and the cubin.
std::string build(const std::string& source, const std::vector<std::string>& options) {
  const auto start = std::chrono::steady_clock::now();
  const Nvrtc& api = nvrtc();
  Handle program = nullptr;
  if (api.create.unchecked(&program, source.c_str(), "kernel.cu", 0, nullptr, nullptr) != 0)
    throw system_error("NVRTC is out of memory");
  const std::shared_ptr<Handle> owner(&program, api.destroy.unchecked);
  const auto fetch = [&](const auto& size_of, const auto& copy) {
    std::size_t size = 0;
    size_of.unchecked(program, &size);
    std::string bytes(size, '\0');
    copy.unchecked(program, bytes.data());
    return bytes;
  };
  std::vector<const char*> words;
  words.reserve(options.size());
  for (const std::string& option : options) words.push_back(option.c_str());
  if (release() >= std::pair(12, 4)) words.push_back("--minimal");  // it then declares less of CUDA's runtime
  if (release().first >= 13) words.push_back("--no-cache");         // so that ptxas always runs, and reports
  const int status = api.compile.unchecked(program, static_cast<int>(words.size()), words.data());
  std::string report = fetch(api.log_size, api.log);
  std::erase(report, '\0');
  if (status != 0)
    throw Error(ErrorKind::compile,
                text("{} failed with status {}{}:\n{}", compiler_description(), status,
                     release() < std::pair(12, 8) ? "; the kernels for sm_90 need 12.8 or later" : "", report));
  log(text("NVRTC took {:.2f} s\n{}", std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(),
           report));
  // Its last line says how long ptxas took, and equal sources should give equal entries.
  return report.substr(0, report.rfind("Compile time")) + '\0' +
         (options[0].find("compute_") != std::string::npos ? fetch(api.ptx_size, api.ptx)
                                                           : fetch(api.cubin_size, api.cubin));
}

}  // namespace

Cubin compile(const std::string& source, const std::string& architecture) {
  const std::vector<std::string> options{"--gpu-architecture=" + architecture, "--std=c++17", "--fmad=false",
                                         "--ptxas-options=-v", "-w"};
  const fs::path& compiler = library_path();
  const std::string recipe = text("{} {} {}\n{}\n{}", compiler.string(), fs::file_size(compiler),
                                  fs::last_write_time(compiler).time_since_epoch().count(), join(options, " "), source);
  const std::string entry = cached("report and cubin\n" + recipe, [&] { return build(source, options); });
  const std::size_t end = entry.find('\0');
  return {entry.substr(end + 1), entry.substr(0, end)};
}

bool has_compiler() {
  static const bool found = [] {
    try {
      return !library_path().empty();
    } catch (const Error&) {
      return false;
    }
  }();
  return found;
}

std::string compiler_description() {
  const auto [major, minor] = release();
  return text("NVRTC {}.{} ({})", major, minor, library_path().string());
}

}  // namespace bitlathe::cuda
