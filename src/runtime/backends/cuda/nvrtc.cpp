#include <algorithm>
#include <array>
#include <chrono>
#include <filesystem>
#include <limits>
#include <vector>

#include "base/support/environment.hpp"
#include "base/support/error.hpp"
#include "runtime/backends/cuda/cuda.hpp"
#include "runtime/cache.hpp"
#include "runtime/hardware/cuda_driver.hpp"

namespace bitlathe::cuda {
namespace {

namespace fs = std::filesystem;

constexpr std::array options{"--std=c++17", "--fmad=false", "--ptxas-options=-v", "-w"};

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

std::string advice() {
  return text("install {}, or set CUDA_HOME",
              usable_names().size() > 1 ? "bitlathe[cuda]" : "'nvidia-cuda-nvrtc-cu12>=12.8' for this driver");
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
  throw system_error("compiling for CUDA needs NVRTC, but no {} was found; {}", join(names, " or "), advice());
}

const fs::path& library_path() {
  static const fs::path path = locate();
  return path;
}

struct Nvrtc {
  SharedLibrary library{library_path()};
  Function<int*, int*> version{library, "nvrtcVersion"};
  Function<int*> architecture_count{library, "nvrtcGetNumSupportedArchs"};
  Function<int*> architectures{library, "nvrtcGetSupportedArchs"};
  Function<Handle*, const char*, const char*, int, const char**, const char**> create{library, "nvrtcCreateProgram"};
  Function<Handle*> destroy{library, "nvrtcDestroyProgram"};
  Function<Handle, int, const char* const*> compile{library, "nvrtcCompileProgram"};
  Function<Handle, std::size_t*> log_size{library, "nvrtcGetProgramLogSize"};
  Function<Handle, char*> log{library, "nvrtcGetProgramLog"};
  Function<Handle, std::size_t*> cubin_size{library, "nvrtcGetCUBINSize"};
  Function<Handle, char*> cubin{library, "nvrtcGetCUBIN"};
  Function<Handle, std::size_t*> ptx_size{library, "nvrtcGetPTXSize"};
  Function<Handle, char*> ptx{library, "nvrtcGetPTX"};
  std::pair<int, int> release;

  // NVRTC opens its builtins by name, and PyPI's has no RUNPATH to find them with. So they are opened first.
  Nvrtc() {
    version.unchecked(&release.first, &release.second);
    const fs::path builtins =
        library_path().parent_path() / text("libnvrtc-builtins.so.{}.{}", release.first, release.second);
    if (std::error_code missing; exists(builtins, missing)) const SharedLibrary stays_loaded(builtins);
  }
};

const Nvrtc& nvrtc() {
  static const Nvrtc& opened = *new Nvrtc;
  return opened;
}

// Before 12.8, some of the instructions of sm_90 and later are missing.
bool knows(const std::string& architecture) {
  int count = 0;
  nvrtc().architecture_count.unchecked(&count);
  std::vector<int> versions(count);
  nvrtc().architectures.unchecked(versions.data());
  const int version = version_of(architecture);
  return std::ranges::count(versions, version) > 0 && (version < 90 || nvrtc().release >= std::pair(12, 8));
}

// The report, a zero byte, and the cubin.
std::string build(const std::string& source, const std::string& architecture) {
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
  const std::string choice = "--gpu-architecture=" + architecture;
  std::vector<const char*> words{choice.c_str()};
  words.insert(words.end(), options.begin(), options.end());
  if (api.release >= std::pair(12, 4)) words.push_back("--minimal");  // it then declares less of CUDA's runtime
  if (api.release.first >= 13) words.push_back("--no-cache");         // so that ptxas always runs, and reports
  const int status = api.compile.unchecked(program, static_cast<int>(words.size()), words.data());
  std::string report = fetch(api.log_size, api.log);
  std::erase(report, '\0');
  if (status != 0)
    throw Error(ErrorKind::compile, text("{} failed with status {}:\n{}", compiler_description(), status, report));
  log(text("NVRTC took {:.2f} s\n{}", std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(),
           report));
  // Its last line says how long ptxas took, and equal sources should give equal entries.
  return report.substr(0, report.rfind("Compile time")) + '\0' +
         (architecture.starts_with("compute_") ? fetch(api.ptx_size, api.ptx) : fetch(api.cubin_size, api.cubin));
}

}  // namespace

Cubin compile(const std::string& source, const std::string& architecture, const std::string& earlier) {
  const fs::path& compiler = library_path();
  const std::string recipe = text("{} {} {}\n{} {} {}\n{}", compiler.string(), fs::file_size(compiler),
                                  fs::last_write_time(compiler).time_since_epoch().count(), architecture,
                                  earlier == architecture ? "" : earlier, join(options, " ", std::identity()), source);
  const std::string entry =
      cached("report and cubin\n" + recipe, [&] { return build(source, architecture_for(architecture, earlier)); });
  const std::size_t end = entry.find('\0');
  return {entry.substr(end + 1), entry.substr(0, end)};
}

// A cubin runs on the later cards of its major version, and PTX on all later ones.
std::string architecture_for(const std::string& architecture, const std::string& earlier) {
  if (knows(architecture)) return architecture;
  if (earlier.empty() || !knows(earlier))
    throw system_error("{} cannot compile for {}; {}", compiler_description(), architecture, advice());
  return version_of(earlier) / 10 == version_of(architecture) / 10 ? earlier : text("compute_{}", version_of(earlier));
}

bool has_compiler(const std::string& architecture, const std::string& earlier) try {
  return !architecture_for(architecture, earlier).empty();
} catch (const Error&) {
  return false;
}

std::string compiler_description() {
  const auto [major, minor] = nvrtc().release;
  return text("NVRTC {}.{} ({})", major, minor, library_path().string());
}

}  // namespace bitlathe::cuda
