"""Tables that another library holds or manages: data frames, Lance and Delta."""
