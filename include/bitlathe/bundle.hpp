#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "bitlathe/kernel.hpp"
#include "bitlathe/model.hpp"

namespace bitlathe {

namespace bundle {
class File;
}

// What `bitlathe bundle create` wrote. Once it is loaded, and for as long as the process lives, any call that needs one
// of its kernels takes it from there. Copies are cheap, and threads may share one.
class Bundle {
 public:
  // It holds native code. If BITLATHE_TRUSTED_KEYS is set, one of those keys must have signed it.
  static Bundle load(const std::filesystem::path& path);

  // One of these public keys must have signed it too.
  static Bundle load(const std::filesystem::path& path, const std::vector<std::filesystem::path>& trusted_keys);

  [[nodiscard]] std::vector<std::string> targets() const;
  [[nodiscard]] std::vector<std::string> kernels() const;  // your own, whose source it holds
  [[nodiscard]] std::vector<std::string> models() const;

  // A name may be empty if there is only one.
  [[nodiscard]] Kernel kernel(std::string_view name = {}) const;
  [[nodiscard]] Model model(std::string_view name = {}, std::string_view device = "cpu") const;

 private:
  explicit Bundle(std::shared_ptr<const bundle::File> file) : file_(std::move(file)) {}

  std::shared_ptr<const bundle::File> file_;
};

}  // namespace bitlathe
