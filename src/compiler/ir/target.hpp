#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace bitlathe {

enum class Family : std::uint8_t { cuda, cpu, opencl, hip, sycl };

// What a kernel is compiled for.
struct Target {
  std::string name;  // "cuda:sm_90"
  Family family = Family::cpu;
  std::vector<std::string> features = {};  // what an instruction's native form may need
  int vector_size = 16;                    // bytes in the widest register or load
  std::int64_t shared_limit = 0;           // bytes of shared memory that one block may have
  std::vector<std::string> flags = {};     // for the C++ compiler, on a CPU
  int warp_size = 32;                      // lanes, if it has the feature "warps"
  bool has_float64 = true;
  bool simulated = false;

  [[nodiscard]] bool has(std::string_view feature) const;
  [[nodiscard]] bool has_all(std::span<const std::string> wanted) const;
  [[nodiscard]] std::string architecture() const {
    return name.substr(name.find(':') + 1) + (has("sm_90a") ? "a" : "");
  }
};

// For choices that are made with no device at hand: an H100's, an A100's, or a small server's.
int usual_processors(const Target& target);

// Within a family, from the oldest to the newest.
std::span<const Target> all_targets();

// Throws an error that lists the names there are.
const Target& target_named(std::string_view name);

}  // namespace bitlathe
