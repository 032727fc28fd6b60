// The measurement log is text. After a heading with its version, each kernel that is loaded has a line:
//
//   AGGREGATE DIGEST FORM TARGET NAME
//
// The aggregate is the digest of the one before it, a space, and the rest of the line. Before the first are 64 zeros.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace bitlathe::bundle {

// Adds a line to the file that BITLATHE_MEASUREMENT_LOG names, if any. Throws if it cannot, so nothing runs unlisted.
void measure(std::string_view code, std::string_view form_and_target, std::string_view name);

struct Replay {
  std::string aggregate;
  std::vector<std::string> entries;  // each line from its digest on
};

// Throws at the first line that does not follow from those before it.
Replay replay(const std::filesystem::path& log_file);

}  // namespace bitlathe::bundle
