#include "runtime/cache.hpp"

#include <mutex>

#include "runtime/bundle/keys.hpp"
#include "support/environment.hpp"
#include "support/files.hpp"
#include "support/hash.hpp"
#include "support/text.hpp"

namespace bitlathe {
namespace {

constexpr int format_version = 1;
constexpr std::size_t largest_entry = 256 << 20;

// An entry is this line and then the binary, so one that is cut, changed or misplaced no longer matches its line.
std::string first_line(const std::string& key, std::string_view binary) {
  return text("bitlathe kernel {} {} {}\n", format_version, key, hash(binary));
}

}  // namespace

std::optional<std::filesystem::path> cache_folder() {
  if (const auto folder = environment("BITLATHE_CACHE_DIR")) return *folder;
  if (const auto folder = environment("XDG_CACHE_HOME")) return std::filesystem::path(*folder) / "bitlathe";
  if (const auto folder = environment("HOME")) return std::filesystem::path(*folder) / ".cache/bitlathe";
  return std::nullopt;
}

std::string cached(std::string_view recipe, const std::function<std::string()>& build, std::string_view kind) {
  const std::optional<std::filesystem::path> folder = cache_folder();
  if (!folder || (kind == "kernel" && !bundle::trusted_keys().empty())) return build();  // nobody has signed its code
  const std::string key = hash(recipe);
  const std::filesystem::path path = *folder / text("{}.{}", key, kind);
  try {
    const std::string entry = read_file(path, largest_entry);
    std::string binary = entry.substr(entry.find('\n') + 1);
    if (entry == first_line(key, binary) + binary) return binary;
    log(text("{} is damaged", path.string()));
  } catch (const std::exception& error) {
    log(text("not in the cache: {}", error.what()));
  }
  std::string binary = build();
  try {
    std::filesystem::create_directories(*folder);
    write_file_atomically(path, first_line(key, binary) + binary);
  } catch (const std::exception& error) {
    static std::once_flag warned;
    std::call_once(warned, warn, text("the cache cannot be written, so each process compiles anew: {}", error.what()));
  }
  return binary;
}

}  // namespace bitlathe
