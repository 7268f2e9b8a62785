// An image to draw lines and labels on. It needs no font file, so a plot looks the same on every machine.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "report/stroke_font.h"

namespace shardfit {

using Color = std::array<std::uint8_t, 3>;

enum class Align { kLeft, kCentre, kRight };

// Positions are in pixels, from the top left. What falls outside is left out.
class Canvas {
 public:
  Canvas(int width, int height, Color background);

  // Smooth, with round ends. A single position gives a dot.
  void line(std::span<const Position> positions, double width, Color color);

  // `at.y` is the baseline, and `size` the height of a digit. See stroke_font.h for the letters.
  void text(std::string_view text, Position at, double size, Color color, Align align = Align::kLeft);

  std::string png() const;

 private:
  void segment(Position from, Position to, double radius, Color color);

  int width_;
  int height_;
  std::vector<std::uint8_t> rows_;  // As PNG wants them: each is a filter byte, 0, and then RGB.
};

}  // namespace shardfit
