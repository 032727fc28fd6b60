#include "runtime/hardware/hardware.hpp"

#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "base/support/environment.hpp"
#include "base/support/error.hpp"
#include "runtime/hardware/cuda_driver.hpp"
#include "runtime/hardware/hip_runtime.hpp"

namespace bitlathe {
namespace {

bool has_feature([[maybe_unused]] std::string_view feature) {
#ifdef __x86_64__
  if (feature == "avx2")
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c");
  if (feature == "avxvnni") return __builtin_cpu_supports("avxvnni");
  if (feature == "avx512") {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
  }
  if (feature == "amx") {  // Linux lets a process use the tiles once it has asked
    constexpr int request_permission = 0x1023;
    constexpr int tile_data = 18;
    return __builtin_cpu_supports("amx-int8") && __builtin_cpu_supports("amx-bf16") &&
           __builtin_cpu_supports("avx512bf16") && syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
  }
#elif defined(__aarch64__)
  if (feature == "neon") return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#endif
  return false;
}

bool can_run(const Target& target) {
  return target.family == Family::cpu && std::ranges::all_of(target.features, has_feature);
}

// The newest that is no newer than the card, or an older one that was asked for.
Target cuda_target(int version, const std::string& model) {
  const Target* forced = forced_target(Family::cuda);
  const Target* best = nullptr;
  for (const Target& target : all_targets()) {
    if (target.family == Family::cuda && version_of(target.architecture()) <= version &&
        (forced == nullptr || forced == &target))
      best = &target;
  }
  if (best == nullptr)
    throw system_error("the {} is sm_{}, but {} or later is needed", model, version,
                       forced != nullptr ? forced->name : "sm_80");
  Target target = *best;
  if (version != 90) std::erase(target.features, "sm_90a");
  return target;
}

// The smaller cards of a generation have the instructions of its first.
const Target& hip_target(const std::string& card, const std::string& model) {
  const std::string name = "hip:" + (card == "gfx1101" || card == "gfx1102" ? "gfx1100" : card);
  const auto found = std::ranges::find(all_targets(), name, &Target::name);
  if (found == all_targets().end())
    throw system_error("the {} is {}, but HIP needs gfx90a, gfx942 or gfx1100 to gfx1102; try opencl", model, card);
  if (const Target* forced = forced_target(Family::hip); forced != nullptr && forced != &*found)
    throw system_error("BITLATHE_TARGET is {}, but the {} is {}", forced->name, model, card);
  return *found;
}

}  // namespace

int version_of(std::string_view architecture) {
  return std::stoi(std::string(architecture.substr(architecture.find('_') + 1)));
}

const Target& cpu_target() {
  const Target* forced = forced_target(Family::cpu);
  if (forced == nullptr) return *std::ranges::find_if(all_targets().rbegin(), all_targets().rend(), can_run);
  if (can_run(*forced)) return *forced;
  throw system_error("BITLATHE_TARGET is {}, but this processor lacks those instructions", forced->name);
}

Hardware cuda_card(std::int64_t ordinal) {
  const int count = cuda::device_count();
  if (ordinal < 0 || ordinal >= count)
    throw value_error("there is no device cuda:{}; this machine has {} CUDA devices", ordinal, count);
  int device = 0;
  cuda::driver().device(&device, static_cast<int>(ordinal));
  const auto attribute = [&](cuda::Attribute which) {
    int value = 0;
    cuda::driver().device_attribute(&value, which, device);
    return value;
  };
  std::array<char, 256> model{};
  cuda::driver().device_name(model.data(), model.size() - 1, device);
  const int version = 10 * attribute(cuda::major_version) + attribute(cuda::minor_version);
  Target target = cuda_target(version, model.data());
  target.shared_limit = std::min<std::int64_t>(target.shared_limit, attribute(cuda::shared_limit));
  return {text("cuda:{}", ordinal),
          model.data(),
          text("sm_{}{}", version, target.has("sm_90a") ? "a" : ""),
          target,
          attribute(cuda::multiprocessors),
          attribute(cuda::l2_size),
          2e3 * attribute(cuda::memory_kilohertz) * attribute(cuda::memory_bus_bits) / 8};
}

Hardware hip_card(std::int64_t ordinal) {
  const int count = hip::device_count();
  if (ordinal < 0 || ordinal >= count)
    throw value_error("there is no device hip:{}; this machine has {} HIP devices", ordinal, count);
  hip::Properties properties{};
  hip::runtime().properties(&properties, static_cast<int>(ordinal));
  const std::string architecture = properties.architecture.data();
  const std::string card = architecture.substr(0, architecture.find(':'));
  const std::string model = properties.name.data();
  return {text("hip:{}", ordinal), model, card, hip_target(card, model), properties.processors, properties.cache_size};
}

const Target* forced_target() try {
  const std::optional<std::string> name = environment("BITLATHE_TARGET");
  return name ? &target_named(*name) : nullptr;
} catch (const Error& error) {
  throw value_error("BITLATHE_TARGET: {}", error.what());
}

const Target* forced_target(Family family) {
  const Target* target = forced_target();
  return target != nullptr && target->family == family ? target : nullptr;
}

// A cubin runs on the later cards of its major version. A kernel with no warps would read weights in another order.
Fit fit_of(const Target& built, bool is_portable, const Target& actual, std::string_view architecture) {
  if (built.family != actual.family || built.has("warps") != actual.has("warps")) return Fit::none;
  if (built.has("spirv")) return Fit::portable;
  if (!actual.has_all(built.features)) return Fit::none;
  if (built.family == Family::hip && built.architecture() != architecture) return Fit::none;
  if (built.family == Family::cuda) {
    const int version = version_of(built.architecture());
    if (version > version_of(actual.architecture())) return Fit::none;
    if (is_portable) return Fit::portable;
    if (version / 10 != version_of(architecture) / 10) return Fit::none;
  }
  return built.name == actual.name ? Fit::exact : Fit::compatible;
}

}  // namespace bitlathe
