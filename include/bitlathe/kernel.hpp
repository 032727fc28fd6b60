#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "bitlathe/array.hpp"
#include "bitlathe/weight.hpp"

namespace bitlathe {

struct KernelOptions {
  // The values of `T.const` parameters, by name. The empty alternative is None.
  std::map<std::string, std::variant<std::monostate, bool, std::int64_t, double, std::string, DType>> constants = {};
  std::string device = {};  // empty: where the first array is. "sim:sm_90" takes host arrays
  Stream stream = nullptr;
};

class UserKernel;

// A kernel in the tile language. Copies are cheap, and threads may share one.
class Kernel {
 public:
  // An array, a number or a weight. The empty alternative leaves a tensor out, as None does.
  using Argument = std::variant<std::monostate, std::int64_t, double, ArrayView, Weight>;

  // `name` may be empty if the source has only one kernel. Mistakes in the source are reported by `run`.
  static Kernel from_file(const std::filesystem::path& path, std::string_view name = {});
  static Kernel from_text(std::string_view source, std::string_view name = {});

  // Takes an argument for each parameter that is no `T.const`, in order. It compiles once for each device, set of
  // constants and set of dtypes. On a GPU the work is queued on `options.stream` and the call returns at once.
  void run(const std::vector<Argument>& arguments, const KernelOptions& options = {}) const;

  explicit Kernel(std::shared_ptr<const UserKernel> impl) : impl_(std::move(impl)) {}
  [[nodiscard]] const std::shared_ptr<const UserKernel>& impl() const { return impl_; }

 private:
  std::shared_ptr<const UserKernel> impl_;
};

}  // namespace bitlathe
