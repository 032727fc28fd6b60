#include "base/support/compiler.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <iterator>
#include <sstream>
#include <system_error>

#include "base/support/cancellation.hpp"
#include "base/support/environment.hpp"
#include "base/support/error.hpp"
#include "base/support/files.hpp"

namespace bitlathe {
namespace {

constexpr std::size_t largest_compiler_output = 256 << 20;

}  // namespace

std::string Compiler::run(const std::vector<std::string>& options) const {
  std::istringstream command(environment(variable).value_or(usual));
  std::vector<std::string> words{std::istream_iterator<std::string>(command), {}};
  words.insert(words.end(), options.begin(), options.end());
  std::vector<char*> argv(words.size() + 1);
  for (std::size_t i = 0; i < words.size(); ++i) argv[i] = words[i].data();

  const TemporaryFolder folder;
  const std::filesystem::path printed = folder.path() / "printed";
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, printed.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  const int failure = posix_spawnp(&child, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) {
    throw system_error("{}, but '{}' cannot be started: {}; set {} to {}", need, words[0],
                       std::generic_category().message(failure), variable, advice);
  }
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    if (is_cancelled()) {
      kill(child, SIGTERM);
      waitpid(child, &status, 0);
      throw Cancelled();
    }
    std::this_thread::sleep_for(std::chrono::microseconds(500));
  }
  std::string output = read_file(printed, largest_compiler_output);
  if (status != 0) throw Error(ErrorKind::compile, text("{} failed:\n{}", words[0], output));
  return output;
}

std::string Compiler::compile(const char* name, std::string_view source, std::vector<std::string> options) const {
  const TemporaryFolder folder;
  write_file_atomically(folder.path() / name, source);
  options.insert(options.end(), {folder.path() / name, "-o", folder.path() / "binary"});
  run(options);
  return read_file(folder.path() / "binary", largest_compiler_output);
}

}  // namespace bitlathe
