#include "companion/companion.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <nlohmann/json.hpp>
#include <tuple>
#include <utility>
#include <vector>

#include "base/text.h"
#include "companion/interpreter.h"
#include "companion_text.h"

namespace shardfit {
namespace {

constexpr const char* kPythonRemedy = "Set SHARDFIT_PYTHON to the Python in which torch is installed.";

// `-c` puts the working folder first in sys.path, as an empty name. It goes before anything is imported.
constexpr const char* kBootstrap =
    "import sys; sys.path = [*filter(None, sys.path)]; import json; requests = open(int(sys.argv[2]), 'rb'); "
    "sources = json.loads(requests.readline()); exec(sources['_server']); serve(requests, sources, *sys.argv[1::2])";

std::string as_line(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

std::vector<char*> pointers_to(std::vector<std::string>& texts) {
  std::vector<char*> pointers;
  pointers.reserve(texts.size() + 1);
  for (std::string& text : texts) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

pid_t spawn_python(const Path& python, const std::string& service, const File& socket, const File& lifeline) {
  std::vector<std::string> words = {
      python, "-c", kBootstrap, service, std::to_string(socket.descriptor()), std::to_string(lifeline.descriptor())};
  std::vector<std::string> variables = python_environment();

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  for (const File* kept : {&socket, &lifeline}) {
    posix_spawn_file_actions_adddup2(&files, kept->descriptor(), kept->descriptor());
  }
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&files, STDERR_FILENO, STDOUT_FILENO);  // The program's stdout is for its results.

  // A terminal or a scheduler sends these to every process of a job. What they mean is for the program to decide.
  sigset_t blocked;
  sigemptyset(&blocked);
  for (const int signal : {SIGINT, SIGHUP, SIGUSR1}) sigaddset(&blocked, signal);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &blocked);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);

  pid_t process = 0;
  const int error = posix_spawnp(&process, python.c_str(), &files, &attributes, pointers_to(words).data(),
                                 pointers_to(variables).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error == 0) return process;
  throw UserError(fmt::format("this job needs Python, but {} cannot be started: {}. {}", python.string(),
                              std::generic_category().message(error), kPythonRemedy));
}

int wait_for_exit(pid_t process) {
  int status = 0;
  while (waitpid(process, &status, 0) < 0 && errno == EINTR) continue;
  return status;
}

}  // namespace

Companion::Companion(std::string service) : service_(std::move(service)), python_(find_python()) {
  const auto check = [](int result) {
    if (result != 0) throw RunError(fmt::format("cannot connect to Python: {}.", system_error_text()));
  };
  std::array<int, 2> ends{};
  check(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()));
  socket_ = File(ends[1], python_);
  const File its_socket(ends[0], python_);
  check(pipe2(ends.data(), O_CLOEXEC));
  lifeline_ = File(ends[1], python_);
  process_ = spawn_python(python_, service_, its_socket, File(ends[0], python_));
}

Companion::~Companion() {
  if (process_ == 0) return;
  kill(process_, SIGKILL);
  wait_for_exit(process_);
}

Json Companion::call(std::string_view function, const Json& arguments) {
  if (!std::exchange(has_sources_, true)) {
    Json sources;
    for (const auto& [name, text] : kCompanionModules) sources[name] = text;
    send(as_line(sources));
  }
  send(fmt::format("[\"{}\",{}]", function, as_line(arguments)));
  Json reply = Json::parse(receive());
  Json& value = reply.at(1);
  if (reply.front() == "result") return std::move(value);
  if (reply.front() == "bytes") return receive_bytes(value.get<std::size_t>());
  if (reply.front() == "input") throw UserError(value.get<std::string>());
  throw RunError(value.get<std::string>());
}

void Companion::abandon() const { std::ignore = ::write(lifeline_.descriptor(), "", 1); }

void Companion::send(std::string line) {
  line += '\n';
  for (std::string_view rest = line; !rest.empty();) {
    const ssize_t sent = ::send(socket_.descriptor(), rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno == EINTR) continue;
    if (sent < 0) report_end();
    rest.remove_prefix(sent);
  }
}

void Companion::receive_more() {
  std::array<char, 1 << 16> piece;
  ssize_t got = 0;
  while ((got = ::read(socket_.descriptor(), piece.data(), piece.size())) < 0 && errno == EINTR) continue;
  if (got <= 0) report_end();
  received_.append(piece.data(), got);
}

std::string Companion::receive() {
  std::size_t searched = 0;
  for (; received_.find('\n', searched) == std::string::npos; receive_more()) searched = received_.size();
  const std::size_t end = received_.find('\n', searched);
  std::string line = std::exchange(received_, received_.substr(end + 1));
  line.resize(end);
  return line;
}

// Only one reply is ever under way, so nothing follows them.
std::string Companion::receive_bytes(std::size_t size) {
  received_.reserve(size);
  while (received_.size() < size) receive_more();
  return std::exchange(received_, {});
}

void Companion::report_end() {
  if (process_ != 0) status_ = wait_for_exit(std::exchange(process_, 0));
  const std::string who = fmt::format("{}, which shardfit runs for {},", python_.string(), in_quotes(service_));
  if (!WIFSIGNALED(status_)) {
    throw UserError(fmt::format("{} ended with status {}. {}", who, WEXITSTATUS(status_), kPythonRemedy));
  }
  if (WTERMSIG(status_) == SIGPROF) throw OutOfTime(who + " took too long.");
  throw RunError(fmt::format("{} was ended by signal {}.{}", who, WTERMSIG(status_),
                             WTERMSIG(status_) == SIGKILL ? " The machine may be out of memory." : ""));
}

}  // namespace shardfit
