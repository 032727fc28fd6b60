#include <vector>

#include "base/support/compiler.hpp"
#include "base/support/environment.hpp"
#include "base/support/error.hpp"
#include "runtime/backends/hip/hip.hpp"
#include "runtime/cache.hpp"
#include "runtime/hardware/hip_runtime.hpp"

namespace bitlathe::hip {
namespace {

constexpr Compiler clang{"BITLATHE_HIP_CLANG", "clang-19", "compiling for HIP needs ROCm's hiprtc, or Clang with lld",
                         "a Clang of version 17 or later"};

void check_rtc(int status, std::string_view call) {
  if (status != 0) throw system_error("hiprtc error {} in {}", status, call);
}

struct Hiprtc {
  template <typename... Parameters>
  using Call = CheckedFunction<check_rtc, Parameters...>;

  SharedLibrary library = rocm_library("libhiprtc");
  Call<Handle*, const char*, const char*, int, const char**, const char**> create{library, "hiprtcCreateProgram"};
  Call<Handle*> destroy{library, "hiprtcDestroyProgram"};
  Call<Handle, int, const char* const*> compile{library, "hiprtcCompileProgram"};
  Call<Handle, std::size_t*> log_size{library, "hiprtcGetProgramLogSize"};
  Call<Handle, char*> log{library, "hiprtcGetProgramLog"};
  Call<Handle, std::size_t*> code_size{library, "hiprtcGetCodeSize"};
  Call<Handle, char*> code{library, "hiprtcGetCode"};

  [[nodiscard]] std::string build(const std::string& source, const std::string& card_option) const {
    Handle program = nullptr;
    create(&program, source.c_str(), "kernel.hip", 0, nullptr, nullptr);
    const std::shared_ptr<Handle> owner(&program, destroy.unchecked);
    const std::array options{card_option.c_str(), "-O3", "-w"};
    const bool failed = compile.unchecked(program, options.size(), options.data()) != 0;
    std::size_t size = 0;
    (failed ? log_size : code_size)(program, &size);
    std::string bytes(size, '\0');
    (failed ? log : code)(program, bytes.data());
    if (failed) throw Error(ErrorKind::compile, text("hiprtc failed:\n{}", bytes.c_str()));
    return bytes;
  }
};

const Hiprtc* find_hiprtc() try { return new Hiprtc; } catch (const Error& error) {
  log(error.what());
  return nullptr;
}

}  // namespace

std::string compile(const std::string& source, const std::string& card) {
  const std::string card_option = "--offload-arch=" + card;
  if (!environment(clang.variable)) {
    if (static const Hiprtc* hiprtc = find_hiprtc(); hiprtc != nullptr) {
      // The file's own name has the whole version.
      const std::filesystem::path file = binary_holding(reinterpret_cast<const void*>(hiprtc->code.unchecked));
      return cached(text("{} {}\n{}", std::filesystem::canonical(file).string(), card, source),
                    [&] { return hiprtc->build(source, card_option); });
    }
  }
  const std::vector<std::string> options{"-x",
                                         "hip",
                                         card_option,
                                         "--cuda-device-only",
                                         "--no-gpu-bundle-output",
                                         "-nogpuinc",
                                         "-nogpulib",
                                         "-fuse-cuid=none",
                                         "-O3",
                                         "-w"};
  return cached(text("{}\n{}\n{}", clang.run({"--version"}), join(options, " "), source),
                [&] { return clang.compile("kernel.hip", source, options); });
}

// The notes are MessagePack, where a number below 128 is one byte, and 0xCC to 0xCE start one of 1, 2 or 4.
std::optional<std::int64_t> figure_in(std::string_view code, std::string_view key) {
  const std::size_t at = code.find(key);
  if (at == std::string_view::npos || at + key.size() == code.size()) return std::nullopt;
  const unsigned char first = code[at + key.size()];
  if (first < 0xCC || first > 0xCE) return first;
  std::int64_t number = 0;
  for (const unsigned char byte : code.substr(at + key.size() + 1, 1 << (first - 0xCC))) number = number << 8 | byte;
  return number;
}

}  // namespace bitlathe::hip
