#include "compiler/ir/target.hpp"

#include <algorithm>

#include "base/support/error.hpp"

namespace bitlathe {
namespace {

Target gpu(int version, std::int64_t shared_kib) {
  Target target{text("cuda:sm_{}", version), Family::cuda, {"warps", "sm_80"}, 16, shared_kib * 1024};
  if (version >= 89) target.features.emplace_back("sm_89");
  if (version >= 90) target.features.emplace_back("sm_90");
  if (version == 90) target.features.emplace_back("sm_90a");  // what later cards dropped again, such as wgmma
  return target;
}

Target amd(std::string card, std::string mma, int warp_size) {
  return {"hip:" + card, Family::hip, {"warps", "amd", std::move(mma), std::move(card)}, 16, 64 << 10, {}, warp_size};
}

// "dpas" lays data out for that instruction, and "xe" says that the hardware is really there.
Target intel(std::string card, int warp_size) {
  return {"intel:" + card, Family::opencl, {"warps", "opencl", "fp16", "dpas", "xe", std::move(card)}, 16, 64 << 10, {},
          warp_size,       warp_size > 8};
}

Target cpu(std::string_view name, int vector_size, std::vector<std::string> features, std::vector<std::string> flags) {
  return {text("cpu:{}", name), Family::cpu, std::move(features), vector_size, 1 << 20, std::move(flags)};
}

}  // namespace

bool Target::has(std::string_view feature) const {
  return feature == "cpu" ? family == Family::cpu : std::ranges::find(features, feature) != features.end();
}

bool Target::has_all(std::span<const std::string> wanted) const {
  return std::ranges::all_of(wanted, [&](const std::string& feature) { return has(feature); });
}

int usual_processors(const Target& target) {
  return target.family == Family::cpu ? 16 : target.has("sm_90") ? 132 : 108;
}

std::span<const Target> all_targets() {
  static const std::vector<std::string> avx512_flags{"-mavx512f",    "-mavx512bw", "-mavx512dq", "-mavx512vl",
                                                     "-mavx512vnni", "-mfma",      "-mf16c"};
  static const std::vector<Target> targets{
      gpu(80, 163),
      gpu(86, 99),
      gpu(89, 99),
      gpu(90, 227),
      gpu(100, 227),
      gpu(120, 99),
      {"opencl", Family::opencl, {"opencl"}, 16, 256 << 10},
      {"spirv", Family::opencl, {"opencl", "spirv"}, 16, 256 << 10},
      intel("dg2", 8),
      intel("pvc", 16),
      amd("gfx90a", "mfma", 64),
      amd("gfx942", "mfma", 64),
      amd("gfx1100", "wmma", 32),
      {"sycl", Family::sycl, {"sycl"}, 16, 256 << 10},
      cpu("scalar", 16, {}, {}),
      cpu("avx2", 32, {"avx2"}, {"-mavx2", "-mfma", "-mf16c"}),
      cpu("avxvnni", 32, {"avx2", "avxvnni"}, {"-mavx2", "-mfma", "-mf16c", "-mavxvnni"}),
      cpu("avx512", 64, {"avx2", "avx512"}, avx512_flags),
      cpu("amx", 64, {"avx2", "avx512", "amx"}, avx512_flags),
      cpu("neon", 16, {"neon"}, {"-march=armv8.2-a+dotprod"}),
  };
  return targets;
}

const Target& target_named(std::string_view name) {
  const auto found = std::ranges::find(all_targets(), normalized(name), &Target::name);
  if (found != all_targets().end()) return *found;
  throw value_error("there is no target '{}'; the targets are {}", name,
                    join(all_targets(), ", ", [](const Target& target) { return target.name; }));
}

}  // namespace bitlathe
