#include "runtime/bundle/measurements.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <memory>
#include <sstream>

#include "base/support/environment.hpp"
#include "base/support/error.hpp"
#include "base/support/files.hpp"
#include "base/support/source.hpp"
#include "runtime/bundle/keys.hpp"

namespace bitlathe::bundle {
namespace {

constexpr std::string_view log_heading = "bitlathe measurement log 1\n";
constexpr std::size_t aggregate_size = 64;
constexpr std::size_t longest_name = 256;
constexpr std::size_t longest_line = 512;
constexpr std::size_t largest_log = 1 << 30;

std::string next_aggregate(std::string_view before, std::string_view entry) {
  return digest(text("{} {}", before, entry));
}

std::string part_of(int file, off_t start, std::size_t most) {
  std::string bytes(most, '\0');
  bytes.resize(std::max<ssize_t>(pread(file, bytes.data(), most, start), 0));
  return bytes;
}

}  // namespace

// Processes may share a log, and take turns at it.
void measure(std::string_view code, std::string_view form_and_target, std::string_view name) {
  const std::optional<std::string> path = security_setting("BITLATHE_MEASUREMENT_LOG");
  if (!path) return;
  int file = open(anchored(*path).c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  if (file < 0 || flock(file, LOCK_EX) != 0) throw file_error("add to the measurement log", *path, errno);
  const std::shared_ptr<int> closer(&file, [](const int* fd) { flock(*fd, LOCK_UN), close(*fd); });
  const off_t size = lseek(file, 0, SEEK_END);
  const std::string tail = part_of(file, std::max<off_t>(size - off_t{longest_line}, 0), longest_line);
  if (size > 0 && (part_of(file, 0, log_heading.size()) != log_heading || !tail.ends_with('\n')))
    throw value_error("BITLATHE_MEASUREMENT_LOG: '{}' is no measurement log, or is cut short", *path);
  const std::string before = std::cmp_greater(size, log_heading.size())
                                 ? tail.substr(tail.rfind('\n', tail.size() - 2) + 1, aggregate_size)
                                 : std::string(aggregate_size, '0');
  const std::string entry = text("{} {} {}", digest(code), form_and_target, name.substr(0, longest_name));
  const std::string line = text("{}{} {}\n", size > 0 ? "" : log_heading, next_aggregate(before, entry), entry);
  if (write(file, line.data(), line.size()) == std::ssize(line)) return;
  const int cause = errno;
  throw file_error("add to the measurement log", *path, ftruncate(file, size) == 0 && cause != 0 ? cause : ENOSPC);
}

Replay replay(const std::filesystem::path& log_file) {
  const auto source = make_source(log_file, read_file(log_file, largest_log, [&](std::string_view start) {
                                    if (!make_source(log_file, start)->text.starts_with(log_heading))
                                      throw value_error("'{}' is no measurement log of version 1", log_file.string());
                                  }));
  Replay result{std::string(aggregate_size, '0'), {}};
  std::istringstream lines(source->text.substr(log_heading.size()));
  int number = 1;
  for (std::string line; ++number, std::getline(lines, line);) {
    if (line.empty()) continue;
    const std::string& entry = result.entries.emplace_back(line.substr(std::min(aggregate_size + 1, line.size())));
    result.aggregate = next_aggregate(result.aggregate, entry);
    if (line != text("{} {}", result.aggregate, entry))
      throw value_error("{}:{}: this line does not follow from those before it", source->name, number);
  }
  return result;
}

}  // namespace bitlathe::bundle
