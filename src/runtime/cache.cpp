#include "runtime/cache.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <vector>

#include "base/support/environment.hpp"
#include "base/support/files.hpp"
#include "base/support/hash.hpp"
#include "base/support/sizes.hpp"
#include "base/support/text.hpp"
#include "runtime/bundle/keys.hpp"

namespace bitlathe {
namespace {

namespace fs = std::filesystem;

constexpr int format_version = 1;
constexpr std::size_t largest_entry = 256 << 20;
constexpr std::int64_t listings_per_limit = 8;  // of the folder, while a process writes as much as the limit

// An entry is this line and then the binary, so one that is cut, changed or misplaced no longer matches its line.
std::string first_line(const std::string& key, std::string_view binary) {
  return text("bitlathe kernel {} {} {}\n", format_version, key, hash(binary));
}

void warn_once(std::string_view message) {
  static std::atomic<bool> has_warned = false;
  if (!has_warned.exchange(true)) warn(message);
}

// Whether anyone but this user and root could have written it.
bool is_open_to_others(const fs::path& path) {
  struct stat facts{};
  return stat(path.c_str(), &facts) == 0 &&
         ((facts.st_uid != geteuid() && facts.st_uid != 0) || (facts.st_mode & (S_IWGRP | S_IWOTH)) != 0);
}

std::optional<std::string> read_entry(const fs::path& path, const std::string& key) try {
  const std::string entry = is_open_to_others(path) ? "" : read_file(path, largest_entry);
  std::string binary = entry.substr(entry.find('\n') + 1);
  if (entry != first_line(key, binary) + binary) {
    log(text("{} is damaged, or is not private", path.string()));
    return std::nullopt;
  }
  utimensat(AT_FDCWD, path.c_str(), nullptr, 0);  // its last use
  return binary;
} catch (const std::exception& error) {
  log(text("not in the cache: {}", error.what()));
  return std::nullopt;
}

// The folder may hold the user's own files too, such as the tuning table.
bool is_entry(const fs::path& file) {
  const std::string key = file.stem();
  return (file.extension() == ".kernel" || file.extension() == ".tuning") && key.size() == hash("").size() &&
         key.find_first_not_of("0123456789abcdef") == std::string::npos;
}

// Keeps the entries that were used last, up to so many bytes.
void trim(const fs::path& folder, std::int64_t room) {
  std::vector<std::tuple<fs::file_time_type, std::int64_t, fs::path>> entries;
  for (const fs::directory_entry& file : fs::directory_iterator(folder)) {
    std::error_code gone;
    if (is_entry(file)) entries.emplace_back(file.last_write_time(gone), file.file_size(gone), file);
  }
  std::ranges::sort(entries, std::greater());
  for (const auto& [time, size, path] : entries) {
    room -= size;
    if (std::error_code gone; room < 0) remove(path, gone);
  }
}

// Listing a large folder takes as long as compiling, so each listing makes room for several entries.
void write_entry(const fs::path& path, const std::string& entry, std::int64_t limit) {
  static std::atomic<std::int64_t> room_made = 0;
  if (std::ssize(entry) > limit) return;
  create_private_folder(path.parent_path());
  if (room_made.fetch_sub(std::ssize(entry)) < std::ssize(entry)) {
    const std::int64_t wanted = std::max(limit / listings_per_limit, std::ssize(entry));
    trim(path.parent_path(), limit - wanted);
    room_made = wanted - std::ssize(entry);
  }
  if (is_open_to_others(path)) remove(path);  // whose permissions the new one would get
  write_file_atomically(path, entry, 0600);
}

}  // namespace

std::optional<fs::path> cache_folder() {
  if (const auto folder = environment("BITLATHE_CACHE_DIR")) return anchored(*folder);
  if (const auto folder = environment("XDG_CACHE_HOME")) return anchored(*folder) / "bitlathe";
  if (const auto folder = environment("HOME")) return fs::path(*folder) / ".cache/bitlathe";
  return std::nullopt;
}

std::string cached(std::string_view recipe, const std::function<std::string()>& build, std::string_view kind) {
  const std::optional<fs::path> folder = cache_folder();
  if (!folder || (kind == "kernel" && !bundle::trusted_keys().empty())) return build();  // nobody has signed its code
  if (is_open_to_others(*folder)) {
    warn_once(
        text("the cache '{}' is skipped, as others may write to it; own it and chmod it to 700, or set "
             "BITLATHE_CACHE_DIR",
             folder->string()));
    return build();
  }
  const std::int64_t limit = size_named("BITLATHE_CACHE_LIMIT", environment("BITLATHE_CACHE_LIMIT").value_or("1GiB"));
  const std::string key = hash(recipe);
  const fs::path path = *folder / text("{}.{}", key, kind);
  if (std::optional<std::string> binary = read_entry(path, key)) return *std::move(binary);
  std::string binary = build();
  try {
    write_entry(path, first_line(key, binary) + binary, limit);
  } catch (const std::exception& error) {
    warn_once(text("the cache cannot be written, so each process compiles anew: {}", error.what()));
  }
  return binary;
}

}  // namespace bitlathe
