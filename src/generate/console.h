// The user's side of a chat: messages from standard input, answers to standard output.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace shardfit {

class Console {
 public:
  Console();

  bool interactive() const { return interactive_; }  // Messages come from a terminal.
  bool shows_on_terminal() const { return shows_on_terminal_; }
  int64_t line() const { return line_; }  // Of the input, from 1: where the last message ended.

  // A line that is not blank; one that ends in a backslash goes on in the next. Empty at the end of the input.
  // Throws UserError for a message that is absurdly long.
  std::optional<std::string> read_message();

  // While one of these lives, Ctrl-C at the terminal does not end the program.
  class Interruptible {
   public:
    explicit Interruptible(const Console& console);
    Interruptible(const Interruptible&) = delete;
    Interruptible& operator=(const Interruptible&) = delete;
    ~Interruptible();

    static bool interrupted();

   private:
    bool active_;
  };

 private:
  bool read_line(std::string_view prompt, std::string& message);

  bool interactive_;
  bool shows_on_terminal_;
  int64_t line_ = 0;
};

}  // namespace shardfit
