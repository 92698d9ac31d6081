/* Listens to NVTX as Nsight does, and writes "+name" for each push and "-" for each pop to $NVTX_LOG.
   The layouts and numbers are those of NVTX's version 3 interface. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
  uint16_t version, size;
  uint32_t category, color_type, color, payload_type, reserved;
  uint64_t payload;
  int32_t message_type;
  const char *message; /* a registered string's handle is its text too: see register_string */
} Event;

typedef struct {
  size_t size;
  int (*get_functions)(int module, void ****table, unsigned *count);
} Callbacks;

static FILE *log_file;

static int push_text(const char *text) { return fprintf(log_file, "+%s\n", text), fflush(log_file); }
static int pop(void) { return fprintf(log_file, "-\n"), fflush(log_file); }
static int push_event(void *domain, const Event *event) { return push_text(event->message); }
static int pop_event(void *domain) { return pop(); }
static void *register_string(void *domain, const char *text) { return strdup(text); }
static void *create_domain(const char *name) { return strdup(name); }

int InitializeInjectionNvtx2(const Callbacks *(*get_export_table)(uint32_t)) {
  void ***core, ***domains;
  unsigned count;
  log_file = fopen(getenv("NVTX_LOG"), "a");
  get_export_table(1)->get_functions(1, &core, &count);
  get_export_table(1)->get_functions(5, &domains, &count);
  *core[9] = (void *)push_text;
  *core[11] = (void *)pop;
  *domains[4] = (void *)push_event;
  *domains[5] = (void *)pop_event;
  *domains[10] = (void *)register_string;
  *domains[12] = (void *)create_domain;
  return 1;
}
