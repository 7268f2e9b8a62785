# The program carries the text of the page that `shardfit report` writes. See docs/reports.md.
foreach(file page.html page.css charts.js page.js)
  set(path "${PROJECT_SOURCE_DIR}/src/report/page/${file}")
  file(READ "${path}" ${file})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
endforeach()
file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/generated/report_page_text.h" @ONLY CONTENT [[
// Made by cmake/ReportPage.cmake from the files in src/report/page.
#pragma once
constexpr const char* kPageHtml = R"text(@page.html@)text";
constexpr const char* kPageStyle = R"text(@page.css@)text";
constexpr const char* kPageScript = R"text(@charts.js@@page.js@)text";
]])
target_include_directories(shardfit_report PRIVATE "${PROJECT_BINARY_DIR}/generated")
