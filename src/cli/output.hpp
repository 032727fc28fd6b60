// The one rule for what a command may write over.
#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string_view>

#include "base/support/cancellation.hpp"
#include "base/support/input_file.hpp"

namespace bitlathe::cli {

struct OutputKind {
  std::string_view name;                                 // "a bundle"
  std::function<bool(const InputFile&)> is_earlier_one;  // it may throw if the file is not
};

// Throws if the file is one of the sources. Unless `force`, it also throws if that has bytes and is not of this kind.
void check_output(const std::filesystem::path& file, const OutputKind& kind, bool force,
                  std::span<const std::filesystem::path> sources = {});

// While one lives, Ctrl-C and SIGTERM cancel the work, so that its drafts are removed before the signal ends the
// process.
class CleanInterrupt {
 public:
  CleanInterrupt();
  CleanInterrupt(const CleanInterrupt&) = delete;
  CleanInterrupt& operator=(const CleanInterrupt&) = delete;
  ~CleanInterrupt();

 private:
  Cancellation cancellation_;
};

}  // namespace bitlathe::cli
